//! A table of the source as the screening sees it: what the file's transforms do with each of its columns.

use pipeline_api::{Column, ExcludedColumn, Selector, TableId, TableSchema};
use pipeline_operators::transform::{BranchRule, ColumnMemory, Rule};

use super::digest::digest;
use super::history::History;
use super::masks::{Exposure, MaskedTable, Treatment};
use super::screening::ScreenInputs;
use crate::config::Pipeline;

/// A transform on one table.
pub struct AppliedRule<'a> {
    pub tables: &'a Selector,
    pub rule: &'a Rule,
    /// The rule has none before it has run on the table.
    memory: Option<&'a ColumnMemory>,
}

impl<'a> AppliedRule<'a> {
    pub fn new(tables: &'a Selector, rule: &'a Rule) -> Self {
        Self { tables, rule, memory: None }
    }

    /// The columns that the rule has read, each under the name that the rule has for it.
    pub fn read_columns(&self) -> &[Column] {
        self.memory.map_or(&[], |memory| &memory.read)
    }

    pub fn treatment(&self, column: &Column) -> Treatment {
        let rule = self.rule;
        // The rule follows a column through a rename, and so may know it by its former name.
        let read_as = &self.read_columns().iter().find(|read| read.id == column.id).unwrap_or(column).name;
        let item_name = self.memory.and_then(|memory| memory.masked.get(&column.id)).unwrap_or(&column.name);

        let is_replaced =
            rule.named().any(|(name, _)| name == item_name) || rule.excepted().any(|name| name == item_name);
        let is_in_star = rule.has_star_for(item_name) && !is_replaced;
        if is_in_star || rule.named().any(|(_, syntax)| syntax.as_column() == Some(read_as)) {
            Treatment::Passed
        } else if is_replaced || rule.named().any(|(_, syntax)| syntax.names().contains(read_as)) {
            Treatment::Masked
        } else {
            Treatment::Omitted
        }
    }

    fn recipe(&self) -> String {
        let patterns: Vec<&str> = self.tables.patterns().iter().map(|pattern| pattern.text.as_str()).collect();
        format!("{patterns:?};{}", self.rule.recipe())
    }
}

/// The named transforms through which a table reaches the sinks. There are none if it reaches a sink as it is.
#[derive(Default)]
struct Readers<'a>(Vec<(AppliedRule<'a>, Readers<'a>)>);

impl<'a> Readers<'a> {
    /// `path` has the named transforms that have made the table, so that a circle in the file ends the search.
    fn of(id: &TableId, pipeline: &'a Pipeline, history: Option<&'a History>, path: &[&TableId]) -> Self {
        if pipeline.sinks.iter().flat_map(|sink| &sink.tables).any(|listed| listed.matches(id)) {
            return Self::default();
        }
        let reader = |branch: &'a BranchRule| {
            let record = history.and_then(|history| history.records.get(&branch.name));
            let memory = record.and_then(|record| record.input_memories.iter().find(|(input, _)| input == id));
            let memory = memory.map(|(_, memory)| memory);
            let further = Self::of(&branch.name, pipeline, history, &[path, &[&branch.name]].concat());
            (AppliedRule { tables: &branch.tables, rule: &branch.rule, memory }, further)
        };
        let reads = |branch: &&BranchRule| branch.tables.matches(id) && !path.contains(&&branch.name);
        Self(pipeline.branches.iter().filter(reads).map(reader).collect())
    }

    /// A column is hidden only if it is hidden on every way to a sink.
    fn treatment(&self, column: &Column) -> Treatment {
        let on_one_way = |(rule, further): &(AppliedRule, Self)| match rule.treatment(column) {
            Treatment::Passed => further.treatment(column),
            hidden => hidden,
        };
        self.0.iter().map(on_one_way).min().unwrap_or(Treatment::Passed)
    }

    fn rules(&self) -> Vec<&AppliedRule<'a>> {
        self.0.iter().flat_map(|(rule, further)| [vec![rule], further.rules()]).flatten().collect()
    }
}

pub struct Candidate<'a> {
    pub table: &'a TableSchema,
    pub identities: &'a [u64],
    excluded: &'a [ExcludedColumn],
    /// Its transform without a name.
    pub own: Option<AppliedRule<'a>>,
    readers: Readers<'a>,
}

impl<'a> Candidate<'a> {
    pub fn new(
        table: &'a TableSchema,
        pipeline: &'a Pipeline,
        history: &'a History,
        inputs: &ScreenInputs<'a>,
    ) -> Self {
        let history = Some(history).filter(|_| !inputs.is_inspection);
        let memory = history.and_then(|history| history.records.get(&table.id)).map(|record| &record.memory);
        let own = pipeline.transforms.iter().find(|rule| rule.tables.matches(&table.id));
        Self {
            table,
            identities: inputs.identities.get(&table.id).map_or(&[], Vec::as_slice),
            excluded: inputs.notes.get(&table.id).map_or(&[], |notes| &notes.excluded),
            own: own.map(|own| AppliedRule { tables: &own.tables, rule: &own.rule, memory }),
            readers: Readers::of(&table.id, pipeline, history, &[]),
        }
    }

    pub fn id(&self) -> &TableId {
        &self.table.id
    }

    /// Every transform that its rows go through.
    pub fn rules(&self) -> impl Iterator<Item = &AppliedRule<'a>> {
        self.own.iter().chain(self.readers.rules())
    }

    fn treatment(&self, column: &Column) -> Treatment {
        match self.own.as_ref().map(|own| own.treatment(column)) {
            None | Some(Treatment::Passed) => self.readers.treatment(column),
            Some(hidden) => hidden,
        }
    }

    pub fn passed_columns(&self) -> impl Iterator<Item = &Column> {
        self.table.columns.iter().filter(|column| self.treatment(column) == Treatment::Passed)
    }

    pub fn hides_columns(&self) -> bool {
        !self.excluded.is_empty() || self.passed_columns().count() < self.table.columns.len()
    }

    /// It is empty for a table that has no transform.
    pub fn rule_digest(&self) -> String {
        let recipes = Vec::from_iter(self.rules().map(AppliedRule::recipe));
        if recipes.is_empty() { String::new() } else { digest(&recipes.join(";")) }
    }

    /// Whether a transform names the table without a wildcard.
    pub fn has_own_rule(&self) -> bool {
        self.rules().any(|rule| rule.tables.names_outright(self.id()))
    }

    /// Whether a projection passes this column on by name, and not just with a `*`.
    pub fn passes_by_name(&self, column: &str) -> bool {
        self.rules().flat_map(|rule| rule.rule.named()).any(|(_, syntax)| syntax.as_column() == Some(column))
    }

    /// There is no exposure without a column that would be shown.
    pub fn exposure(&self, columns: Vec<String>, reason: String) -> Option<Exposure> {
        if columns.is_empty() {
            return None;
        }
        Some(Exposure { table: self.id().clone(), columns, reason, rule: self.rule_digest() })
    }

    pub fn record_in(&self, masked: &mut MaskedTable) {
        masked.identities.extend(self.identities);
        masked.passed_names.clear();
        for column in &self.table.columns {
            masked.record_column(column, self.treatment(column));
        }
        masked.record_excluded(self.excluded);
    }
}
