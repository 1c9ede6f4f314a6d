//! Turns a whole pipeline into one shard's.

use std::sync::Arc;

use pipeline_api::{Code, Declared, Problem, Shard, ShardAssignment, SourceSharding, TableId};
use pipeline_storage::Location;

use super::ownership::TableOwners;
use super::partition_keys::unkeyed_operators;
use super::shared_tables::shared_tables;
use crate::config::{Pipeline, Sharding};
use crate::plan::{Knowledge, Topology};

/// The folder of one shard within a state folder or a savepoint. Without a shard, it is `root` itself.
pub fn folder(root: &Location, shard: Option<Shard>) -> Location {
    shard.map_or_else(|| root.clone(), |shard| root.join(&format!("shard-{}", shard.label())))
}

/// Gives the pipeline the source, sinks and state of one shard. Returns the errors that forbid the split, as far as the
/// file alone tells. If a connector has no shards, the pipeline is left as it was.
pub fn narrow(pipeline: &mut Pipeline, shard: Shard) -> Vec<Problem> {
    let Some(source) = shardable_source(pipeline) else {
        let sources = &pipeline.sources;
        let what = if sources.is_list() {
            "a list of sources".to_owned()
        } else {
            format!("a {} source", sources.type_names())
        };
        return vec![unshardable(what)];
    };
    let mut sink_configs = Vec::new();
    for sink in &pipeline.sinks {
        match sink.config.as_shardable() {
            Some(shardable) => sink_configs.push(shardable.for_shard(shard)),
            None => return vec![unshardable(format!("the {} sink", sink.key)).at(sink.place)],
        }
    }

    let mut problems = Vec::new();
    let mut windowed = Vec::new();
    let mut is_by_partition = false;
    if let Declared::Tables(tables) = pipeline.source.declared() {
        is_by_partition = true;
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
        let topology = Topology::whole(pipeline, &ids, Knowledge::Doubtful, &mut Vec::new());
        problems.extend(unkeyed_operators(pipeline, &topology));
        problems.extend(shared_tables(pipeline, &topology, shard, |_| None));
        windowed.extend(ids.into_iter().filter(|id| !topology.streams[id].readers.is_empty()));
    }

    let owners = TableOwners::new(pipeline, shard.count);
    let assignment = ShardAssignment { shard, owner: Arc::new(move |id| owners.owner(id)), windowed };
    pipeline.source = source.for_shard(&assignment).into();
    for (sink, config) in pipeline.sinks.iter_mut().zip(sink_configs) {
        sink.config = config;
    }
    let root = pipeline.state.clone();
    pipeline.state = folder(&root, Some(shard));
    pipeline.sharding = Some(Sharding { assignment, root, is_by_partition });
    problems
}

/// Shards find each other through their states, so a source that keeps none cannot have any.
fn shardable_source(pipeline: &Pipeline) -> Option<&dyn SourceSharding> {
    if pipeline.source.properties().is_stateless() { None } else { pipeline.source.as_shardable() }
}

fn unshardable(connector: String) -> Problem {
    Problem::error(format!("{connector} cannot be split into shards"))
        .with_code(Code::Unsupported)
        .fix("run it without `--shard`")
}
