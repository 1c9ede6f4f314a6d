//! Writes one of the sink's tables as a Flink SQL table.

use pipeline_api::{FlinkTable, SinkFlinkExport, SinkTable, TableId};
use pipeline_formats::ValueFormat;

use super::config::{KafkaSinkConfig, TRANSACTION_TIMEOUT};
use super::record_config::RecordConfig;

impl SinkFlinkExport for KafkaSinkConfig {
    fn flink_table(&self, table: &SinkTable) -> Result<FlinkTable, String> {
        let schema = &table.schema;
        if let Some(setting) = unsupported_setting(&self.records, &schema.id) {
            return Err(setting.to_owned());
        }

        let topic = self.records.topic(&schema.id);
        let format = if self.records.is_plain_json() { "json" } else { "debezium-json" };
        let mut table = self.cluster.flink_table(&topic)?.with("value.format", format);
        table = table.with(&format!("value.{format}.encode.decimal-as-plain-number"), true);
        if self.is_exactly_once {
            table = table
                .with("sink.delivery-guarantee", "exactly-once")
                .with(TRANSACTION_TIMEOUT, self.transaction_timeout.as_millis())
                .with("sink.transactional-id-prefix", format!("{}.flink.{topic}", self.cluster.base_name()));
        }
        if schema.key.is_empty() {
            return Ok(table);
        }

        table = table.with("key.format", "json");
        if self.records.is_plain_json() {
            return Ok(FlinkTable { has_primary_key: true, ..table.with("connector", "upsert-kafka") });
        }
        let key_names: Vec<&str> = schema.key_columns().map(|column| column.name.as_str()).collect();
        Ok(table.with("key.fields", key_names.join(";")))
    }
}

/// The first setting that Flink SQL lacks, if there is one.
fn unsupported_setting(records: &RecordConfig, table: &TableId) -> Option<&'static str> {
    if records.connect.is_some() || records.format == ValueFormat::CanalJson {
        Some("this `value.format`")
    } else if records.is_outbox() {
        Some("`topic-column`, `key-column` and `value-column`")
    } else if !records.table_headers(table).is_empty() || !records.header_columns.is_empty() {
        Some("headers")
    } else if records.shares_topic(table) {
        Some("`topic` and topic mappings, where `route` or `topic.prefix` would do")
    } else if records.is_all_to_zero {
        Some("`all-to-zero`")
    } else {
        None
    }
}
