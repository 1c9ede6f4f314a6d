//! Finds the tables that several shards would write, where that cannot be right.

use std::collections::BTreeSet;

use pipeline_api::{Problem, Shard, SinkProperties, TableId};

use crate::config::Pipeline;
use crate::plan::{Knowledge, Origin, Topology};

/// What is wrong with the file, or with splitting it, given the database's tables in this shard and `elsewhere`.
///
/// A shard that has only some of the tables cannot tell this from its own topology. Any other pipeline can, and gets no
/// problems from here.
pub fn check_tables(
    pipeline: &Pipeline,
    own: &[TableId],
    elsewhere: &BTreeSet<TableId>,
    knowledge: Knowledge,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    if let Some(sharding) = &pipeline.sharding
        && !sharding.is_by_partition
    {
        let assignment = &sharding.assignment;
        let all: Vec<TableId> = own.iter().chain(elsewhere).cloned().collect();
        let topology = Topology::whole(pipeline, &all, knowledge, &mut problems);
        problems.extend(shared_tables(pipeline, &topology, assignment.shard, |id| Some((assignment.owner)(id))));
    }
    problems
}

/// `owner` gives the shard that has a table of the source, or `None` if every shard has a part of it.
pub fn shared_tables(
    pipeline: &Pipeline,
    topology: &Topology,
    shard: Shard,
    owner: impl Fn(&TableId) -> Option<u32>,
) -> Vec<Problem> {
    if shard.count <= 1 {
        return Vec::new();
    }

    let mut problems = Vec::new();
    for (id, target) in &topology.targets {
        let owners: BTreeSet<Option<u32>> =
            target.origins.iter().map(|origin| source_table(topology, origin).and_then(&owner)).collect();
        let mut sinks = target.sinks.iter().map(|&index| &pipeline.sinks[index]);

        if owners.len() > 1 {
            let Some(sink) = sinks.next() else { continue };
            let origins: Vec<String> = target.origins.iter().map(TableId::to_string).collect();
            let problem = Problem::error(format!("{id} merges {}, which are in different shards", origins.join(", ")));
            problems.push(problem.at(sink.place).fix("make its route the first that they match, or do not merge them"));
        } else if owners.contains(&None)
            && let Some(sink) = sinks.find(|sink| has_one_writer(sink.config.properties()))
        {
            let message = format!("every shard would write {id}, and a table of the {} sink has one writer", sink.key);
            let fix = "send it to Kafka, and let another pipeline take it from there";
            problems.push(Problem::error(message).at(sink.place).fix(fix));
        }
    }
    problems
}

fn has_one_writer(sink: SinkProperties) -> bool {
    sink.marks_tables() || sink.keeps_rows()
}

/// The table of the source that a table is made from, by way of each operator's first input. Dead letters have none.
fn source_table<'a>(topology: &'a Topology, mut id: &'a TableId) -> Option<&'a TableId> {
    loop {
        match topology.streams.get(id)?.origin {
            Origin::Source { .. } => return Some(id),
            Origin::Results { operator } | Origin::Late { operator, .. } => id = topology.inputs(operator).first()?,
            Origin::Branch { .. } => id = topology.branch(id)?.inputs.first()?,
            Origin::DeadLetters => return None,
        }
    }
}
