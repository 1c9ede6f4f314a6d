//! Which shard has each table of a database.
//!
//! **Invariant.** The answer goes by the table's name and the file alone, so a table never moves when others come and go.
//! Stored states rest on it, so the hash must never change.

use pipeline_api::{Problem, Selector, TableId};
use pipeline_operators::rule::OperatorBlock;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{Pipeline, Route};

pub struct TableOwners {
    routes: Vec<Route>,
    /// The tables that feed a join or a named transform, directly or through other operators.
    joined: Vec<Selector>,
    shard_count: u32,
}

impl TableOwners {
    pub fn new(pipeline: &Pipeline, shard_count: u32) -> Self {
        // A named transform may unite tables, or feed a join.
        let mut joined = Vec::from_iter(pipeline.branches.iter().map(|rule| rule.tables.clone()));
        let mut others = Vec::from_iter(&pipeline.operators);
        while let Some(index) = others.iter().position(|operator| is_or_feeds_join(operator, &joined)) {
            let operator = others.swap_remove(index);
            joined.extend(operator.inputs.iter().map(|input| input.tables.clone()));
        }
        Self { routes: pipeline.routes.clone(), joined, shard_count }
    }

    /// The index of the shard that has a table. All tables that feed a join or a named transform are in shard 0.
    pub fn owner(&self, id: &TableId) -> u32 {
        if self.joined.iter().any(|input| input.matches(id)) {
            return 0;
        }
        // The id after the routes is hashed, so that tables which are merged stay together.
        let target = self.routes.iter().find_map(|route| route.apply(id)?.ok()).unwrap_or_else(|| id.clone());
        let hash = xxh3_64(target.parts().join("\0").as_bytes());
        (hash % u64::from(self.shard_count)) as u32
    }
}

fn is_or_feeds_join(operator: &OperatorBlock, joined: &[Selector]) -> bool {
    let late_tables = operator.inputs.iter().filter_map(|input| input.late_table.as_ref());
    let mut outputs = late_tables.chain([&operator.name]);
    operator.inputs.len() > 1 || outputs.any(|id| joined.iter().any(|input| input.matches(id)))
}

/// The error for a table that an edit of the routes or joins would give to another shard.
pub fn moved(id: &TableId) -> Problem {
    Problem::error(format!("this edit moves {id} to another shard, which would deliver it again"))
        .fix("undo the edit, and make it together with a change of the number of shards")
}
