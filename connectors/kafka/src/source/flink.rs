//! Writes one of the source's tables as a Flink SQL table.

use pipeline_api::{FlinkTable, SourceFlinkExport, TableId};
use pipeline_formats::{DeclaredFormat, DeclaredTable};

use super::bounds::{self, Bound};
use super::config::{GROUP, ISOLATION, KafkaSourceConfig, OFFSET_RESET};

impl SourceFlinkExport for KafkaSourceConfig {
    fn flink_table(&self, id: &TableId) -> Result<FlinkTable, String> {
        let index = self.tables.iter().position(|table| table.id() == id).ok_or("a table that is not declared")?;
        let format = flink_format(&self.tables[index])?;
        if self.topics.patterns.iter().any(|pattern| pattern.table == index) {
            return Err("`topic-pattern`".to_owned());
        }
        let own_topics = self.topics.all().into_iter().filter(|topic| topic.tables.contains(&index));
        let topics: Vec<String> = own_topics.map(|topic| topic.name).collect();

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
fn flink_format(table: &DeclaredTable) -> Result<&'static str, String> {
    let name = table.format.name();
    match table.format {
        _ if !table.has_only_plain_options() => {
            Err("a table with `origin`, a handling mode, METADATA, JSON or no `columns`".to_owned())
        }
        DeclaredFormat::DebeziumJson => Ok(name),
        DeclaredFormat::Json if table.schema.key.is_empty() => Ok(name),
        DeclaredFormat::Json => Err("`format: json` with `primary-keys`".to_owned()),
        _ => Err(format!("`format: {name}`")),
    }
}
