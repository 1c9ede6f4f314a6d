use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Code, ColumnType, CommitMode, Contents, Loss, Marker, Options, Place, Problem, Result, RowError,
    Shard, Sink, SinkConfig, SinkContext, SinkIdentity, SinkInspection, SinkProperties, SinkRewind, SinkRow,
    SinkSharding, SinkTable, SinkVerify, TableId, TableMarkers, TableSchema, Visitor,
};
use uuid::Uuid;

use crate::catalog::{CatalogConfig, MARKER_PROPERTY};
use crate::commit::Mismatch;
use crate::settings::Settings;
use crate::sink::IcebergSink;
use crate::{changelog, ddl, held, identity, partition, rewind, schema, sink};

/// How many of a state's tables are looked up to tell whose it is.
const RECOGNIZED_TABLES: usize = 10;

#[derive(Debug, Clone)]
pub struct IcebergConfig {
    place: Place,
    catalog: CatalogConfig,
    settings: Arc<Settings>,
}

impl IcebergConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let catalog = CatalogConfig::read(options);
        let settings = Settings::read(options, pipeline).into();
        options.ignore(&["job.id.prefix", "sink.compaction.commit.parallelism"]);
        options.refuse(&["hadoop.conf."]);
        Self { place: options.place("catalog.properties.warehouse"), catalog, settings }
    }

    fn folder_problem(&self) -> Option<Problem> {
        let warehouse = std::path::absolute(self.catalog.local_warehouse()?).ok()?;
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
        let catalog = self.catalog.find().await?;
        inspection.actions.extend(catalog.is_none().then(|| format!("create {}", self.destination())));
        for planned in tables.iter().map(|planned| self.settings.shape(planned)) {
            let id = &planned.schema.id;
            let Some(table) = (if let Some(catalog) = &catalog { catalog.load(id).await? } else { None }) else {
                inspection.actions.push(format!("create Iceberg table {id}"));
                continue;
            };
            if table.property(MARKER_PROPERTY).is_none() {
                inspection.problems.extend(ddl::match_fields(&table, &planned).err());
                inspection.actions.push(format!("take over the empty Iceberg table {id}"));
                continue;
            }
            inspection.problems.extend(table.own_marker(lineage).err());
            if !planned.is_renewed && identity::is_rolled_back(&table)? {
                let refusal = sink::refusal(id, &Mismatch::rolled_back()).within(format!("Iceberg table {id}"));
                inspection.problems.push(Problem::from(refusal).with_code(Code::DestinationRolledBack));
            }
            // The run says what cannot be altered when the log gets there.
            let alteration = ddl::alteration(&table, &planned, &self.settings).ok().flatten();
            inspection.actions.extend(
                alteration.map(|alteration| format!("alter Iceberg table {id}: {}", alteration.parts.join(", "))),
            );
        }
        Ok(())
    }

    fn check_table(&self, planned: &SinkTable) -> Option<Problem> {
        let id = &planned.schema.id;
        if let Some((name, _)) = changelog::COLUMNS
            .iter()
            .find(|(name, _)| self.settings.is_changelog && planned.schema.position(name).is_some())
        {
            return Some(
                Problem::error(format!("{id} has a column {name}, and a changelog adds its own"))
                    .fix("rename it in a transform"),
            );
        }
        let table = Some(self.settings.shape(planned)).filter(|table| !table.partition_keys.is_empty())?;
        let cause = schema::derive(&table.schema, None)
            .and_then(|(schema, _)| partition::spec(&table.partition_keys, &schema))
            .err()?;
        Some(
            Problem::from(cause.within(format!("Iceberg table {id}")))
                .fix("correct the `partition-keys` of its transform, or `partition.key`"),
        )
    }
}

#[async_trait]
impl SinkConfig for IcebergConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::PerTable,
            contents: if self.settings.is_changelog { Contents::History } else { Contents::CurrentRows },
            reads_hints: false,
            writes_local_files: self.catalog.has_local_files(),
            preferred_interval: Some(Duration::from_secs(10)),
        }
    }

    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        schema::can_retype(from, to)
    }

    fn destination(&self) -> String {
        format!("{}{}", self.catalog.destination, if self.settings.is_changelog { ", as changelogs" } else { "" })
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        let unused = self.settings.unused_partitions(tables).filter(|_| !tables.is_empty());
        let unused = unused
            .map(|id| Problem::note(format!("`partition.key` names {id}, which is none of this sink's tables so far")));
        tables
            .iter()
            .filter_map(|table| self.check_table(table))
            .chain(unused)
            .map(|problem| problem.at(self.place))
            .collect()
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        if self.settings.is_changelog {
            schema::unfit_rows(&changelog::as_appended(batch))
        } else {
            schema::unfit_rows(batch)
        }
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        let mut inspection =
            SinkInspection { problems: Vec::from_iter(self.folder_problem()), ..SinkInspection::default() };
        if let Err(error) = self.inspect_tables(tables, lineage, &mut inspection).await {
            inspection.problems.push(error.into());
        }
        inspection.problems.iter_mut().for_each(|problem| problem.place = Some(self.place));
        inspection
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(IcebergSink::new(self.catalog.open().await?, self.settings.clone(), context)))
    }

    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        if self.settings.is_changelog { None } else { Some(self) }
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(self)
    }

    fn as_table_markers(&self) -> Option<&dyn TableMarkers> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }
}

#[async_trait]
impl SinkVerify for IcebergConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        held::spell(batch, visit)
    }

    async fn read_back(&self, schema: &TableSchema, visit: Visitor<'_, SinkRow>) -> Result<()> {
        if let Some(catalog) = self.catalog.find().await?
            && let Some(table) = catalog.load(&schema.id).await?
        {
            held::read_back(&table, schema, visit).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SinkIdentity for IcebergConfig {
    async fn losses(&self, _: &serde_json::Value) -> Result<Vec<Loss>> {
        Ok(Vec::new())
    }

    async fn recognizes(&self, saved: &serde_json::Value) -> Result<bool> {
        let Some(catalog) = self.catalog.find().await? else { return Ok(false) };
        for state in rewind::states(saved)?.into_iter().take(RECOGNIZED_TABLES) {
            if catalog.load(&state.table).await?.is_some_and(|table| table.metadata().uuid() == state.uuid) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[async_trait]
impl SinkRewind for IcebergConfig {
    async fn check_rewind(&self, saved: &serde_json::Value, all: &[serde_json::Value], lineage: Uuid) -> Result<()> {
        rewind::rewind(&*self.catalog.open().await?, saved, all, lineage, false).await.map(drop)
    }

    async fn pin(&self, saved: &serde_json::Value) -> Result<()> {
        rewind::pin(&*self.catalog.open().await?, saved).await
    }

    async fn rewind(
        &self,
        saved: &serde_json::Value,
        all: &[serde_json::Value],
        lineage: Uuid,
    ) -> Result<serde_json::Value> {
        rewind::rewind(&*self.catalog.open().await?, saved, all, lineage, true).await
    }
}

#[async_trait]
impl TableMarkers for IcebergConfig {
    async fn adopt(&self, saved: &serde_json::Value, may_keep_rows: bool) -> Result<(Vec<Marker>, serde_json::Value)> {
        rewind::adopt(&*self.catalog.open().await?, saved, may_keep_rows).await
    }
}

#[async_trait]
impl SinkSharding for IcebergConfig {
    fn for_shard(&self, _: Shard) -> Box<dyn SinkConfig> {
        Box::new(self.clone())
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        Ok(Vec::new())
    }

    async fn inherit(
        &self,
        formers: &[&serde_json::Value],
        tables: &BTreeSet<TableId>,
        lineage: Uuid,
        cache: &Path,
    ) -> Result<serde_json::Value> {
        rewind::inherit(self.catalog.open().await?, formers, tables, lineage, cache).await
    }
}
