use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, HeldRow, Marker, Options, Place, Problem, Result, Sink, SinkConfig, SinkContext,
    SinkInspection, SinkTable, TableSchema, Unfit, Visit,
};
use uuid::Uuid;

use crate::catalog::Catalog;
use crate::sink::IcebergSink;
use crate::{ddl, partition, schema};

const WAREHOUSE: &str = "catalog.properties.warehouse";

#[derive(Debug, Clone)]
pub struct IcebergConfig {
    pipeline: String,
    place: Place,
    warehouse: PathBuf,
    /// From the file's folder, wherever that is.
    written_warehouse: String,
}

impl IcebergConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let warehouse = options.require(WAREHOUSE, "./warehouse").path(WAREHOUSE).unwrap_or_default();
        options.ignore(&["job.id.prefix", "sink.compaction.commit.parallelism"]);
        options.refuse(&["catalog.properties."]);
        options.refuse(&["table.properties.", "hadoop.conf.", "partition.key", "sink.compaction."]);
        Self {
            pipeline: pipeline.to_owned(),
            place: options.place(WAREHOUSE),
            written_warehouse: options.as_written(&warehouse),
            warehouse,
        }
    }

    fn folder_problem(&self) -> Option<Problem> {
        let warehouse = std::path::absolute(&self.warehouse).unwrap_or_else(|_| self.warehouse.clone());
        let name = warehouse.display();
        if warehouse.to_str().is_none_or(|path| path.contains(['#', '?'])) {
            let problem = Problem::error(format!("readers take the warehouse's path for a URL, and {name} is not one"));
            return Some(problem.fix("choose a path without `#` and `?`"));
        }
        let existing = warehouse.ancestors().find(|folder| folder.exists())?;
        let cause = tempfile::tempfile_in(existing).err()?;
        let problem =
            Problem::error(format!("warehouse {name} cannot be written: {}: {}", existing.display(), cause.kind()));
        Some(problem.fix("name a folder that this user may write to").about_writing())
    }

    async fn inspect_tables(
        &self,
        tables: &[SinkTable],
        lineage: Option<Uuid>,
        inspection: &mut SinkInspection,
    ) -> Result<()> {
        let catalog = if Catalog::exists(&self.warehouse) { Some(Catalog::open(&self.warehouse).await?) } else { None };
        inspection.actions.extend(catalog.is_none().then(|| format!("create {}", self.destination())));
        for planned in tables {
            let id = &planned.schema.id;
            let Some(table) = (if let Some(catalog) = &catalog { catalog.load(id).await? } else { None }) else {
                inspection.actions.push(format!("create Iceberg table {id}"));
                continue;
            };
            inspection.problems.extend(table.own_marker(lineage).err());
            // The run says what cannot be altered when the log gets there.
            let alteration = ddl::alteration(&table, planned).ok().flatten();
            inspection.actions.extend(
                alteration.map(|alteration| format!("alter Iceberg table {id}: {}", alteration.parts.join(", "))),
            );
        }
        Ok(())
    }
}

#[async_trait]
impl SinkConfig for IcebergConfig {
    fn keeps_rows(&self) -> bool {
        true
    }

    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        schema::can_retype(from, to)
    }

    fn preferred_interval(&self) -> Option<Duration> {
        Some(Duration::from_secs(10))
    }

    fn destination(&self) -> String {
        format!("the Iceberg warehouse {}", self.written_warehouse)
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        let problem = |table: &SinkTable| {
            let cause = schema::derive(&table.schema, None)
                .and_then(|(schema, _)| partition::spec(&table.partition_keys, &schema))
                .err()?;
            let problem = Problem::from(cause.within(format!("Iceberg table {}", table.schema.id)));
            Some(problem.at(self.place).fix("correct the `partition-keys` of its transform"))
        };
        tables.iter().filter(|table| !table.partition_keys.is_empty()).filter_map(problem).collect()
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<Unfit> {
        schema::unfit_rows(batch)
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        let mut inspection = SinkInspection { problems: Vec::from_iter(self.folder_problem()), actions: Vec::new() };
        if let Err(error) = self.inspect_tables(tables, lineage, &mut inspection).await {
            inspection.problems.push(error.into());
        }
        inspection.problems.iter_mut().for_each(|problem| problem.place = Some(self.place));
        inspection
    }

    fn spell(&self, batch: &ChangeBatch, visit: Visit<'_, HeldRow>) -> Result<()> {
        crate::held::spell(batch, visit)
    }

    async fn read_back(&self, schema: &TableSchema, visit: Visit<'_, HeldRow>) -> Result<bool> {
        if Catalog::exists(&self.warehouse)
            && let Some(table) = Catalog::open(&self.warehouse).await?.load(&schema.id).await?
        {
            crate::held::read_back(&table, schema, visit).await?;
        }
        Ok(true)
    }

    async fn rewind(&self, saved: &serde_json::Value, lineage: Uuid, applies: bool) -> Result<serde_json::Value> {
        crate::rewind::rewind(&Catalog::open(&self.warehouse).await?, saved, lineage, applies).await
    }

    async fn adopt(&self, saved: &serde_json::Value, may_keep_rows: bool) -> Result<(Vec<Marker>, serde_json::Value)> {
        crate::rewind::adopt(&Catalog::open(&self.warehouse).await?, saved, may_keep_rows).await
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(IcebergSink::new(Catalog::open(&self.warehouse).await?, &self.pipeline, context.cache)))
    }
}
