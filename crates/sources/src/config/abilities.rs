//! The optional abilities of a list. Each call goes to the sources that have the ability.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use pipeline_api::{
    ChangeBatch, FlinkTable, LogStatus, Result, SourceFlinkExport, SourceLag, SourceReplay, SourceScan, SourceState,
    TableId, Visitor,
};

use super::Sources;
use crate::SourceBlock;
use crate::open::Translation;
use crate::state::{ListState, position_of};

/// A source that does not answer must leave the caller time for the figures of the others.
const LAG_TIMEOUT: Duration = Duration::from_secs(8);

impl Sources {
    /// By its name, the [`SourceScan::head`] of each source that has one.
    pub async fn heads(&self) -> Result<BTreeMap<String, u64>> {
        let mut heads = BTreeMap::new();
        for block in self.blocks.iter() {
            if let Some(source) = block.config.as_scannable() {
                heads.insert(block.name.clone(), source.head().await.map_err(|error| block.outer_error(error))?);
            }
        }
        Ok(heads)
    }
}

#[async_trait]
impl SourceScan for Sources {
    async fn scan(&self, tables: &[TableId], saved: &SourceState, visit: Visitor<'_, ChangeBatch>) -> Result<()> {
        let state = ListState::load(saved, &self.blocks)?;
        for block in self.blocks.iter() {
            let own_tables = Vec::from_iter(block.own(tables));
            let Some(source) = block.config.as_scannable().filter(|_| !own_tables.is_empty()) else { continue };
            let mut translation = Translation::default();
            let mut visit = |batch: ChangeBatch| {
                visit(ChangeBatch { schema: translation.schema(&block.prefix, &batch.schema), ..batch })
            };
            let own = state.state_of(block, saved).unwrap_or_default();
            source.scan(&own_tables, &own, &mut visit).await.map_err(|error| block.outer_error(error))?;
        }
        Ok(())
    }

    /// A list's offset is the sum of its sources'. One may be ahead of its own head by what another lacks, so only
    /// [`Sources::heads`] tell when each has been reached.
    async fn head(&self) -> Result<u64> {
        Ok(self.heads().await?.into_values().fold(0, u64::saturating_add))
    }
}

#[async_trait]
impl SourceLag for Sources {
    async fn log_status(&self, position: &serde_json::Value) -> Result<LogStatus> {
        let ask = async |block: &SourceBlock| {
            let Some(source) = block.config.as_lag() else { return LogStatus::default() };
            let position = position_of(position, &self.blocks, &block.name);
            let cause = match tokio::time::timeout(LAG_TIMEOUT, source.log_status(position)).await {
                Ok(Ok(log)) => return log,
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it does not answer".to_owned(),
            };
            LogStatus { warnings: vec![format!("it could not be asked: {cause}")], ..LogStatus::default() }
        };
        let logs = join_all(Vec::from_iter(self.blocks.iter().map(ask))).await;

        let sum = |all: Option<u64>, own: Option<u64>| all.into_iter().chain(own).reduce(u64::saturating_add);
        let mut all = LogStatus::default();
        for (block, own) in self.blocks.iter().zip(logs) {
            all.lag_bytes = sum(all.lag_bytes, own.lag_bytes);
            all.lag_records = sum(all.lag_records, own.lag_records);
            let name = &block.name;
            all.retained.extend(own.retained.into_iter().map(|(holder, bytes)| (format!("{holder} of {name}"), bytes)));
            all.warnings.extend(own.warnings.iter().map(|warning| block.within(warning)));
        }
        Ok(all)
    }
}

fn replay_of(block: &SourceBlock) -> Option<&dyn SourceReplay> {
    block.config.as_replay().filter(|_| block.can_replay())
}

#[async_trait]
impl SourceReplay for Sources {
    fn companions(&self, table: &TableId) -> Vec<TableId> {
        let (block, id) = self.inner(table);
        let companions = replay_of(block).map(|replay| replay.companions(&id)).unwrap_or_default();
        companions.iter().map(|id| block.prefix.outer(id)).collect()
    }

    fn retracting_tables(&self, saved: &SourceState) -> BTreeSet<TableId> {
        let state = ListState::load(saved, &self.blocks).unwrap_or_default();
        let mut tables = BTreeSet::new();
        for block in self.blocks.iter() {
            let Some(replay) = replay_of(block) else { continue };
            let own = replay.retracting_tables(&state.state_of(block, saved).unwrap_or_default());
            tables.extend(own.iter().map(|id| block.prefix.outer(id)));
        }
        tables
    }

    async fn gaps(&self, tables: &BTreeSet<TableId>) -> Result<Vec<String>> {
        let mut gaps = Vec::new();
        for block in self.blocks.iter() {
            let own_tables = BTreeSet::from_iter(block.own(tables));
            let Some(replay) = replay_of(block).filter(|_| !own_tables.is_empty()) else { continue };
            let own = replay.gaps(&own_tables).await.map_err(|error| block.outer_error(error))?;
            gaps.extend(own.iter().map(|gap| block.within(gap)));
        }
        Ok(gaps)
    }

    fn rewind(&self, saved: &SourceState, tables: &BTreeSet<TableId>) -> Result<SourceState> {
        self.with_states(saved, |block, own| {
            let own_tables = BTreeSet::from_iter(block.own(tables));
            let replay = replay_of(block).filter(|_| !own_tables.is_empty());
            replay.map_or_else(|| Ok(own.clone()), |replay| replay.rewind(own, &own_tables))
        })
    }
}

impl SourceFlinkExport for Sources {
    fn flink_table(&self, table: &TableId) -> Result<FlinkTable, String> {
        let (block, id) = self.inner(table);
        block.config.as_flink_export().ok_or("a source other than Kafka")?.flink_table(&id)
    }
}
