//! One table in one sink: what of it can be compared, and what has been found.

use std::collections::BTreeSet;

use pipeline_api::{SinkTable, TableId};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Origin, Plan};
use serde::Serialize;

use super::ledger::{Columns, Fault, Finding};

/// How many keys that differ are named for one table in one sink. The rest are counted.
const MOST_NAMED: usize = 100;

/// The result for one table in one sink. `verify --format json` prints it.
#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub sink: String,
    pub table: String,
    /// Why the table was not compared.
    pub skipped: Option<String>,
    pub skipped_columns: Vec<String>,
    /// How many rows the source has.
    pub rows: u64,
    pub different: u64,
    /// How many keys were written while they were compared.
    pub changed: u64,
    /// How many keys the source has lost, and the sink keeps because the file says so.
    pub kept: u64,
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub key: String,
    #[serde(flatten)]
    pub fault: Fault,
}

pub struct Comparison {
    /// The sink's index in the pipeline.
    pub sink: usize,
    pub table: SinkTable,
    /// The table's origins, and all that steps make them of.
    pub ancestors: BTreeSet<TableId>,
    pub columns: Columns,
    pub verdict: Verdict,
    /// How many keys a further round must look at.
    pub suspects: u64,
}

/// What decides which tables and columns can be compared.
pub struct Plans<'a> {
    /// The plan for the tables as they are now.
    pub current: &'a Plan,
    /// The history as of the last checkpoint.
    pub delivered: &'a History,
    /// The tables whose snapshot has not ended.
    pub copying: &'a [String],
}

impl Comparison {
    /// Returns `None` if the sink does not get the table.
    pub fn new(pipeline: &Pipeline, plans: &Plans, sink: usize, id: &TableId) -> Option<Self> {
        let block = &pipeline.sinks[sink];
        let topology = &plans.current.topology;
        let table = plans.current.sink_table(block, id, &topology.targets[id])?;
        let SinkTable { origins, schema, .. } = &table;
        let delivered = plans.delivered.sink_schema(block, id).map(|schema| &schema.output);
        let table_plans: Vec<_> = origins.iter().filter_map(|origin| plans.current.table_plans.get(origin)).collect();
        let transforms: Vec<_> = table_plans.iter().filter_map(|table| table.transform.as_ref()).collect();

        let is_compared = |index: &usize| {
            let column = &schema.columns[*index];
            let is_unstable = transforms
                .iter()
                .any(|transform| transform.unstable.iter().any(|&at| transform.output.columns[at].name == column.name));
            let delivered_type = delivered.and_then(|table| Some(&table.columns[table.position(&column.name)?].ty));
            !is_unstable && delivered_type == Some(&column.ty)
        };
        let (compared, others): (Vec<usize>, Vec<usize>) = (0..schema.columns.len()).partition(is_compared);

        let ancestors = BTreeSet::from_iter(origins.iter().flat_map(|origin| topology.ancestors(pipeline, origin)));
        let ancestor_plans = || ancestors.iter().filter_map(|id| plans.current.table_plans.get(id));
        let has_steps = ancestors.iter().any(|id| !topology.streams[id].origin.is_source());
        let follows_source = |id: &TableId| match topology.streams[id].origin {
            Origin::Source { .. } | Origin::Branch { .. } => true,
            Origin::Results { operator } => pipeline.operators[operator].is_verifiable(),
            Origin::Late { .. } | Origin::DeadLetters => false,
        };
        let skipped = if !ancestors.iter().all(follows_source)
            || (has_steps && !ancestor_plans().all(|table| table.is_repeatable()))
        {
            Some("its rows depend on more than the source's current rows")
        } else if origins
            .iter()
            .flat_map(|origin| topology.sources_of(pipeline, origin))
            .any(|source| source.config.as_scannable().is_none())
        {
            Some("a source of its rows has no current rows to compare it with")
        } else if delivered.is_none() {
            Some("it has not been delivered yet")
        } else if ancestors.iter().any(|id| plans.copying.contains(&id.to_string())) {
            Some("it is still being copied")
        } else if ancestor_plans().any(|table| table.keeps_deleted_rows()) {
            Some("it keeps deleted rows")
        } else if ancestor_plans().any(|table| table.is_provisional) {
            Some("its columns have changed under its rule")
        } else if compared.is_empty() || schema.key.iter().any(|column| others.contains(column)) {
            Some("its key has changed")
        } else {
            None
        };

        let verdict = Verdict {
            sink: block.key.clone(),
            table: id.to_string(),
            skipped: skipped.map(str::to_owned),
            skipped_columns: others.iter().map(|&index| schema.columns[index].name.clone()).collect(),
            ..Verdict::default()
        };
        let key = if schema.key.is_empty() { compared.clone() } else { schema.key.clone() };
        let columns = Columns { names: schema.names().map(str::to_owned).collect(), key, compared };
        Some(Self { sink, table, ancestors, columns, verdict, suspects: skipped.is_none().into() })
    }

    /// Whether the next round must read this table.
    pub fn is_open(&self) -> bool {
        self.suspects > 0
    }
}

impl Verdict {
    /// Counts a key that no further round will look at.
    pub(super) fn count(&mut self, finding: Finding) {
        match finding {
            Finding::Suspect | Finding::Changed => self.changed += 1,
            Finding::Kept => self.kept += 1,
            Finding::Differs { key, fault } => {
                self.different += 1;
                if self.differences.len() < MOST_NAMED {
                    self.differences.push(Difference { key, fault });
                }
            }
        }
    }
}
