use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{ColumnType, Options, Place, Problem, Result, Sink, SinkConfig, SinkContext, TableSchema};
use uuid::Uuid;

use crate::catalog::Catalog;
use crate::schema;
use crate::sink::IcebergSink;

const WAREHOUSE: &str = "catalog.properties.warehouse";

#[derive(Debug, Clone)]
pub struct IcebergConfig {
    pipeline: String,
    place: Place,
    warehouse: PathBuf,
}

impl IcebergConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let warehouse = options.require(WAREHOUSE, "./warehouse").path(WAREHOUSE).unwrap_or_default();
        options.ignore(&["job.id.prefix", "sink.compaction.commit.parallelism"]);
        options.refuse(&["catalog.properties.type", "catalog.properties.uri", "catalog.properties.catalog-impl"]);
        options.refuse(&["table.properties.", "hadoop.conf.", "partition.key", "sink.compaction."]);
        Self { pipeline: pipeline.to_owned(), place: options.place(WAREHOUSE), warehouse }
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
        Some(problem.fix("name a folder that this user may write to"))
    }

    async fn table_problems(&self, tables: &[Arc<TableSchema>], lineage: Option<Uuid>) -> Result<Vec<Problem>> {
        let mut problems = Vec::new();
        if Catalog::exists(&self.warehouse) {
            let catalog = Catalog::open(&self.warehouse).await?;
            for schema in tables {
                problems.extend(catalog.load(&schema.id).await?.and_then(|table| table.own_marker(lineage).err()));
            }
        }
        Ok(problems)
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

    async fn inspect(&self, tables: &[Arc<TableSchema>], lineage: Option<Uuid>) -> Vec<Problem> {
        let problems = match self.folder_problem() {
            Some(problem) => vec![problem],
            None => self.table_problems(tables, lineage).await.unwrap_or_else(|error| vec![error.into()]),
        };
        problems.into_iter().map(|problem| problem.at(self.place)).collect()
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(IcebergSink::new(Catalog::open(&self.warehouse).await?, &self.pipeline, context.cache)))
    }
}
