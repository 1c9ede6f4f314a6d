//! Writes one of the source's tables as a Flink SQL table.

use pipeline_api::{FlinkTable, SourceFlinkExport, TableId};
use pipeline_formats::{DeclaredFormat, DeclaredTable};

use super::bounds::{self, Bound};
use super::config::{GROUP, ISOLATION, KafkaSourceConfig, OFFSET_RESET};

impl SourceFlinkExport for KafkaSourceConfig {
    fn flink_table(&self, id: &TableId) -> Result<FlinkTable, String> {
        let index = self.tables.iter().position(|table| table.id() == id).ok_or("a table that is not declared")?;
        let format = flink_format(&self.tables[index])?;
        let topics: Vec<&str> =
            self.topics.iter().filter(|topic| topic.table == index).map(|topic| topic.name.as_str()).collect();

        let mut table = self.cluster.flink_table(&topics.join(";"))?;
        table = table.with("format", format).with(ISOLATION, "read_committed");
        if let Some(group) = &self.group {
            table = table.with(GROUP, group);
        }
        if let Some(reset) = &self.reset {
            table = table.with(OFFSET_RESET, if *reset == Bound::Earliest { "earliest" } else { "latest" });
        }

        table = self.start.add_to_flink_table(table, &bounds::START)?;
        if let Some(end) = &self.end {
            table = end.add_to_flink_table(table, &bounds::END)?;
        }
        Ok(table)
    }
}

/// An error names the setting that Flink SQL lacks.
fn flink_format(table: &DeclaredTable) -> Result<&'static str, &'static str> {
    match table.format {
        DeclaredFormat::DebeziumJson => Ok("debezium-json"),
        DeclaredFormat::Json if table.schema.key.is_empty() => Ok("json"),
        DeclaredFormat::Json => Err("`format: json` with `primary-keys`"),
        DeclaredFormat::AvroConfluent => Err("`format: avro-confluent`"),
    }
}
