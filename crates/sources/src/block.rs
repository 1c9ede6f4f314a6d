//! One `source` block of the file.

use std::sync::{Arc, Mutex};

use pipeline_api::{
    Declared, Error, HeldBack, Identities, Place, Problem, Rereading, SourceConfig, SourceName, SourceProperties,
    TableId, TableSchema,
};

use crate::Prefix;

/// Its methods take and give outer ids. Those of `config` go by inner ones.
#[derive(Clone)]
pub struct SourceBlock {
    /// It is empty unless `source` is a list.
    pub name: String,
    /// Its `type`, such as `postgres`.
    pub type_name: &'static str,
    /// The name that the connector was given for what it creates on its server.
    pub label: String,
    pub place: Place,
    pub prefix: Prefix,
    /// How the engine must treat its tables. A file that is read beside a log counts as a log.
    pub properties: SourceProperties,
    pub config: Arc<dyn SourceConfig>,
    /// The error after which this process has not heard from the source again.
    pub last_outage: Arc<Mutex<Option<Error>>>,
}

impl SourceBlock {
    /// Whether the file asks this source for the table.
    pub fn selects(&self, id: &TableId) -> bool {
        let Some(id) = self.prefix.inner(id) else { return false };
        match self.config.declared() {
            Declared::Tables(tables) => tables.iter().any(|table| table.id == id),
            Declared::Patterns { tables, excluded, parts, .. } => {
                // A pattern also matches an id that has fewer parts, which may be another source's.
                (self.name.is_empty() || id.parts().len() == parts) && tables.matches(&id) && !excluded.matches(&id)
            }
        }
    }

    /// Whether a pattern with no wildcard selects the table.
    pub fn names_outright(&self, id: &TableId) -> bool {
        let Declared::Patterns { tables, .. } = self.config.declared() else { return false };
        self.prefix.inner(id).is_some_and(|id| tables.names_outright(&id))
    }

    /// The tables with their columns, if the file declares each.
    pub fn declared_tables(&self) -> Option<Vec<Arc<TableSchema>>> {
        let Declared::Tables(tables) = self.config.declared() else { return None };
        Some(tables.iter().map(|table| self.prefix.outer_schema(table)).collect())
    }

    /// Whether only a server knows its tables.
    pub fn has_patterns(&self) -> bool {
        matches!(self.config.declared(), Declared::Patterns { .. })
    }

    /// Whether it takes no snapshot, and reads its log again when the user asks.
    pub fn can_replay(&self) -> bool {
        self.properties.rereading == Rereading::Never && self.config.as_replay().is_some()
    }

    /// How records name this source, given its first table.
    pub fn name_for_records(&self, table: Option<&TableId>) -> SourceName {
        let inner = table.and_then(|id| self.prefix.inner(id));
        let database = inner.and_then(|id| self.config.table_properties(&id).database);
        SourceName { product: self.properties.product, database }
    }

    /// The inner ids of those of these tables that it selects.
    pub(crate) fn own<'a>(&self, ids: impl IntoIterator<Item = &'a TableId>) -> impl Iterator<Item = TableId> {
        ids.into_iter().filter(|id| self.selects(id)).filter_map(|id| self.prefix.inner(id))
    }

    /// Two servers may give their tables the same numbers. The source that was once the file's only one keeps its own.
    pub(crate) fn outer_identities(&self, identities: Identities, was_alone: bool) -> Identities {
        let salt = if was_alone { 0 } else { xxhash_rust::xxh3::xxh3_64(self.name.as_bytes()) };
        let salted = |numbers: Vec<u64>| numbers.into_iter().map(|number| number ^ salt).collect();
        self.prefix.outer_keys(identities).map(|(id, numbers)| (id, salted(numbers))).collect()
    }

    pub(crate) fn within(&self, text: &str) -> String {
        format!("source {}: {text}", self.name)
    }

    pub(crate) fn outer_error(&self, error: Error) -> Error {
        let fix = error.fix().map(|fix| self.outer_advice(fix, error.table()));
        let error = error.with_table(|id| self.prefix.outer(id)).within(format!("source {}", self.name));
        fix.into_iter().fold(error, Error::with_fix)
    }

    pub(crate) fn outer_problem(&self, problem: Problem) -> Problem {
        Problem {
            message: self.within(&self.outer_advice(&problem.message, problem.scope())),
            fix: problem.fix.as_ref().map(|fix| self.outer_advice(fix, problem.scope())),
            table: problem.table.as_ref().map(|id| self.prefix.outer(id)),
            concerns: problem.concerns.as_ref().map(|id| self.prefix.outer(id)),
            ..problem
        }
    }

    pub(crate) fn outer_held_back(&self, held_back: HeldBack) -> HeldBack {
        let fix = self.outer_advice(&held_back.fix, Some(&held_back.table));
        HeldBack { table: self.prefix.outer(&held_back.table), fix, ..held_back }
    }

    /// Makes the commands in a connector's advice name this source, and the table as the pipeline knows it.
    fn outer_advice(&self, text: &str, table: Option<&TableId>) -> String {
        let text = text.replace("FILE --skip-log", &format!("FILE --skip-log --source {}", self.name));
        match table {
            Some(id) => text.replace(&format!("FILE {id}"), &format!("FILE {}", self.prefix.outer(id))),
            None => text,
        }
    }
}
