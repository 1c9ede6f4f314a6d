//! Narrows a pipeline to one of its shards, or says why it cannot be split.

mod census;
mod keys;

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{Declared, Problem, Selector, Shard, ShardAssignment, TableId};

use crate::config::Pipeline;
use pipeline_storage::Location;
use crate::plan::{Knowledge, Topology, Origin};
pub use census::{ShardCount, folder, open_savepoint};

/// How a running instance stands to the others.
pub struct Sharding {
    pub split: ShardAssignment,
    /// `state.dir`, which holds every shard's state.
    pub root: Location,
    /// Or else by tables.
    pub is_by_partition: bool,
}

/// Returns the errors that forbid it, as far as the file alone tells.
pub fn narrow(pipeline: &mut Pipeline, shard: Shard) -> Vec<Problem> {
    if pipeline.source.is_stateless() {
        return vec![Problem::error("a file source cannot be split into shards").fix("run it without `--shard`")];
    }
    let mut problems = Vec::new();
    let mut windowed = Vec::new();
    let is_by_partition = matches!(pipeline.source.declared(), Declared::Tables(_));
    if let Declared::Tables(tables) = pipeline.source.declared() {
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
        let topology = Topology::whole(pipeline, &ids, Knowledge::Doubtful, &mut Vec::new());
        problems.extend(keys::unkeyed_operators(pipeline, &topology));
        problems.extend(shared_tables(pipeline, &topology, shard, |_| None));
        windowed.extend(ids.into_iter().filter(|id| !topology.streams[id].readers.is_empty()));
    }
    let split = ShardAssignment { shard, owner: owner(pipeline, shard.count), windowed };
    pipeline.source.split(&split);
    pipeline.sinks.iter_mut().for_each(|sink| sink.config.split(shard));
    let own = folder(&pipeline.state, Some(shard));
    pipeline.sharding = Some(Sharding { split, root: std::mem::replace(&mut pipeline.state, own), is_by_partition });
    problems
}

/// Goes by a table's name alone, so that a table never moves when others come and go. Stored states rest on it.
///
/// Tables that are merged hash alike, because it takes the id after the routes. All that feed a join are in shard 0.
fn owner(pipeline: &Pipeline, count: u32) -> Arc<dyn Fn(&TableId) -> u32 + Send + Sync> {
    let routes = pipeline.routes.clone();
    let mut joined = Vec::<Selector>::new();
    let mut others = Vec::from_iter(&pipeline.operators);
    while let Some(index) = others.iter().position(|operator| {
        let mut made = operator.inputs.iter().filter_map(|input| input.late_table.as_ref()).chain([&operator.name]);
        operator.inputs.len() > 1 || made.any(|id| joined.iter().any(|input| input.matches(id)))
    }) {
        joined.extend(others.swap_remove(index).inputs.iter().map(|input| input.tables.clone()));
    }
    Arc::new(move |id| {
        if joined.iter().any(|input| input.matches(id)) {
            return 0;
        }
        let target = routes.iter().find_map(|route| route.apply(id)?.ok()).unwrap_or_else(|| id.clone());
        (xxhash_rust::xxh3::xxh3_64(target.parts().join("\0").as_bytes()) % u64::from(count)) as u32
    })
}

/// An error for each table that several shards would write, where that cannot be right. `owner` is `None` for all.
fn shared_tables(
    pipeline: &Pipeline,
    topology: &Topology,
    shard: Shard,
    owner: impl Fn(&TableId) -> Option<u32>,
) -> Vec<Problem> {
    let owner_of = |mut id| loop {
        match topology.streams.get(id)?.origin {
            Origin::Source { .. } => return owner(id),
            Origin::Results(index) | Origin::Late(index, _) => id = topology.inputs(index).first()?,
            Origin::DeadLetters => return None,
        }
    };
    let mut problems = Vec::new();
    for (id, target) in topology.targets.iter().filter(|_| shard.count > 1) {
        let owners: BTreeSet<Option<u32>> = target.origins.iter().map(owner_of).collect();
        let mut sinks = target.sinks.iter().map(|&index| &pipeline.sinks[index]);
        if let Some(sink) = sinks.clone().next().filter(|_| owners.len() > 1) {
            let origins: Vec<String> = target.origins.iter().map(TableId::to_string).collect();
            let problem = Problem::error(format!("{id} merges {}, which are in different shards", origins.join(", ")));
            problems.push(problem.at(sink.place).fix("make its route the first that they match, or do not merge them"));
        } else if let Some(sink) = sinks.find(|sink| sink.config.marks_tables() && owners.contains(&None)) {
            let problem = Problem::error(format!(
                "every shard would write {id}, and a table of the {} sink has one writer",
                sink.key
            ));
            problems.push(problem.at(sink.place).fix("send it to Kafka, and let another pipeline take it from there"));
        }
    }
    problems
}

impl Sharding {
    /// What is wrong with the file, or with splitting it, given the database's tables in this shard and `elsewhere`.
    pub fn check(
        &self,
        pipeline: &Pipeline,
        own: &[TableId],
        elsewhere: &BTreeSet<TableId>,
        knowledge: Knowledge,
    ) -> Vec<Problem> {
        let (all, mut problems): (Vec<_>, _) = (own.iter().chain(elsewhere).cloned().collect(), Vec::new());
        let topology = Topology::whole(pipeline, &all, knowledge, &mut problems);
        problems.extend(shared_tables(pipeline, &topology, self.split.shard, |id| Some((self.split.owner)(id))));
        problems
    }
}

/// For a table that an edit of the routes or joins would give to another shard.
pub fn moved(id: &TableId) -> Problem {
    Problem::error(format!("this edit moves {id} to another shard, which would deliver it again"))
        .fix("undo the edit, and make it together with a change of the number of shards")
}
