//! Compares a stored state with the cluster, and hands it on to a savepoint's run or to other shards.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{
    Code, Error, Loss, Marker, Result, Shard, SinkConfig, SinkIdentity, SinkRewind, SinkSharding, TableId, TableMarkers,
};
use serde_json::Value;
use uuid::Uuid;

use crate::client::Client;
use crate::config::ElasticsearchConfig;
use crate::index::{Index, Owner, name_of};
use crate::progress::{self, Progress, ProgressDocument};
use crate::state::State;

impl ElasticsearchConfig {
    async fn progress(&self, client: &Client) -> Result<Progress> {
        Ok(ProgressDocument::read(client, &self.marker_index, &self.writer()).await?.progress)
    }
}

#[async_trait]
impl SinkIdentity for ElasticsearchConfig {
    async fn recognizes(&self, saved: &Value) -> Result<bool> {
        Ok(self.progress(&Client::connect(self).await?).await?.destination == State::read(saved)?.destination)
    }

    async fn losses(&self, saved: &Value) -> Result<Vec<Loss>> {
        let state = State::read(saved)?;
        let client = Client::connect(self).await?;
        let progress = self.progress(&client).await?;
        let is_rolled_back = state.steps.is_some_and(|(done, _)| progress.step < done);

        let mut losses = Vec::new();
        for table in &state.tables {
            let name = name_of(&table.schema.id);
            let cause = match Index::find(&client, &name).await? {
                None => "is not there any more",
                Some(index) if index.owner().is_none_or(|owner| owner.writer != self.writer()) => {
                    "is not the one that the pipeline has written"
                }
                Some(_) if is_rolled_back => {
                    "may lack changes, since the sink's marker is gone or older than the state"
                }
                Some(_) if table.aside.is_some() && Index::written(&client, &name).await?.is_empty() => {
                    "has lost the index that was to replace it"
                }
                Some(_) => continue,
            };
            losses.push(Loss {
                table: table.schema.id.clone(),
                cause: format!("index {name} of {client} {cause}"),
                is_edit: false,
            });
        }
        Ok(losses)
    }
}

/// An index cannot go back, so the sink asks for a re-snapshot of each table once it has recovered.
#[async_trait]
impl SinkRewind for ElasticsearchConfig {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<()> {
        State::read(saved).map(drop)
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        Ok(serde_json::to_value(State { is_rewound: true, ..State::read(saved)?.adopted() })?)
    }
}

/// One marker stands for all tables of its commit.
#[async_trait]
impl TableMarkers for ElasticsearchConfig {
    async fn adopt(&self, saved: &Value, may_keep_rows: bool) -> Result<(Vec<Marker>, Value)> {
        let mut state = State::read(saved)?;
        let progress = self.progress(&Client::connect(self).await?).await?;
        if state.commit.as_ref().is_none_or(|commit| progress.step >= commit.last_step) {
            state = state.adopted();
        }
        for origin in state.tables.iter_mut().flat_map(|table| &mut table.origins) {
            origin.sweep.kept.truncated |= may_keep_rows;
        }
        let tables =
            progress.marker.iter().flat_map(|marker| &marker.basis).map(|basis| basis.tables).max().unwrap_or(0);
        Ok((
            progress.marker.into_iter().flat_map(|marker| vec![marker; tables.max(1)]).collect(),
            serde_json::to_value(state)?,
        ))
    }
}

#[async_trait]
impl SinkSharding for ElasticsearchConfig {
    fn for_shard(&self, shard: Shard) -> Box<dyn SinkConfig> {
        Box::new(Self { writer_name: self.writer_name.for_shard(shard), fence: Arc::default(), ..self.clone() })
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        let all = progress::of_all_writers(&Client::connect(self).await?, &self.marker_index).await?;
        Ok(self.writer_name.other_splits(all.into_iter().map(|(writer, progress)| (writer, progress.marker))))
    }

    async fn inherit(&self, formers: &[&Value], tables: &BTreeSet<TableId>, lineage: Uuid, _: &Path) -> Result<Value> {
        let client = Client::connect(self).await?;
        let all = progress::of_all_writers(&client, &self.marker_index).await?;
        let mut own = State::default().adopted();
        for former in formers {
            let former = State::read(former)?;
            let is_sent = |step: u64| {
                all.iter().any(|(_, progress)| progress.destination == former.destination && progress.step >= step)
            };
            if former.commit.iter().any(|commit| !is_sent(commit.last_step))
                || former.tables.iter().any(|table| table.aside.is_some())
            {
                return Err(Error::new(
                    Code::InvalidRequest,
                    "a shard was still writing or building an index at its savepoint",
                )
                .with_fix("let every shard catch up, and take the savepoints again"));
            }
            own.number = own.number.max(former.number);
            own.tables.extend(former.tables.into_iter().filter(|table| tables.contains(&table.schema.id)));
        }
        for table in &own.tables {
            let index = Index::find(&client, &name_of(&table.schema.id)).await?;
            if let Some(index) =
                index.filter(|index| index.owner().is_some_and(|owner| self.writer_name.is_same_sink(&owner.writer)))
            {
                index.set_owner(&client, &Owner { writer: self.writer(), lineage }).await?;
            }
        }
        Ok(serde_json::to_value(own)?)
    }
}
