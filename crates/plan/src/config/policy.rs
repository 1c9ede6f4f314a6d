//! What a sink does with each kind of schema change.

use pipeline_api::{Options, Problem, Value, did_you_mean};

/// The value of `schema.change.behavior`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behavior {
    /// A change stops the run.
    Exception,
    /// The sink follows every change.
    Evolve,
    /// The sink follows the changes that it can, and otherwise keeps a column's old type.
    TryEvolve,
    /// The sink loses no data: a dropped column stays, and a rename adds a column.
    Lenient,
    /// The sink keeps the columns that it has.
    Ignore,
}

impl Behavior {
    pub const NAMES: &[(&str, Self)] = &[
        ("evolve", Self::Evolve),
        ("try_evolve", Self::TryEvolve),
        ("lenient", Self::Lenient),
        ("ignore", Self::Ignore),
        ("exception", Self::Exception),
    ];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchemaChangeKind {
    AddColumn,
    AlterColumnType,
    DropColumn,
    RenameColumn,
    TruncateTable,
    DropTable,
    /// A partition has been dropped, detached or truncated.
    DropPartition,
}

/// Flink CDC's names for the kinds and their families. Tables are always created, and a table's own comment is never carried.
/// Flink CDC has no `drop.partition`, so it is in no family.
const NAMES: &[(&str, &[SchemaChangeKind])] = {
    use SchemaChangeKind::*;
    &[
        ("add.column", &[AddColumn]),
        ("alter.column.type", &[AlterColumnType]),
        ("drop.column", &[DropColumn]),
        ("rename.column", &[RenameColumn]),
        ("truncate.table", &[TruncateTable]),
        ("drop.table", &[DropTable]),
        ("drop.partition", &[DropPartition]),
        ("create.table", &[]),
        ("alter.table.comment", &[]),
        ("all", &[AddColumn, AlterColumnType, DropColumn, RenameColumn, TruncateTable, DropTable]),
        ("column", &[AddColumn, AlterColumnType, DropColumn, RenameColumn]),
        ("table", &[TruncateTable, DropTable]),
        ("add", &[AddColumn]),
        ("alter", &[AlterColumnType]),
        ("create", &[]),
        ("drop", &[DropColumn, DropTable]),
        ("rename", &[RenameColumn]),
    ]
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchemaChangeAction {
    Apply,
    Skip,
    Stop,
}

/// One sink's answer to schema changes.
#[derive(Debug, Clone)]
pub struct Policy {
    pub behavior: Behavior,
    /// `None` stands for every kind but `drop.table`, which deletes data.
    included: Option<Vec<SchemaChangeKind>>,
    excluded: Vec<SchemaChangeKind>,
}

impl Policy {
    pub fn new(behavior: Behavior) -> Self {
        let excluded = if behavior == Behavior::Lenient {
            vec![SchemaChangeKind::TruncateTable, SchemaChangeKind::DropTable]
        } else {
            Vec::new()
        };
        Self { behavior, included: None, excluded }
    }

    /// Reads the keys of a `sink` block that choose among the kinds of change.
    pub fn read(options: &mut Options, behavior: Behavior) -> Self {
        let mut policy = Self::new(behavior);
        if let Some(names) = read_names(options, "include.schema.changes")
            && !names.is_empty()
        {
            policy.included = Some(kinds_of(&names));
        }
        if let Some(names) = read_names(options, "exclude.schema.changes") {
            if names.contains(&"create.table") || names.contains(&"create") {
                let note = Problem::note("missing tables and topics are created all the same");
                options.report("exclude.schema.changes", note);
            }
            policy.excluded = kinds_of(&names);
        }
        policy
    }

    pub fn action(&self, kind: SchemaChangeKind) -> SchemaChangeAction {
        if kind == SchemaChangeKind::DropPartition {
            let is_kept =
                matches!(self.behavior, Behavior::Lenient | Behavior::Ignore) || self.excluded.contains(&kind);
            return if is_kept { SchemaChangeAction::Skip } else { SchemaChangeAction::Apply };
        }

        let is_included =
            self.included.as_ref().map_or(kind != SchemaChangeKind::DropTable, |included| included.contains(&kind));
        if !is_included || self.excluded.contains(&kind) {
            return SchemaChangeAction::Skip;
        }
        match self.behavior {
            Behavior::Exception => SchemaChangeAction::Stop,
            Behavior::Ignore => SchemaChangeAction::Skip,
            Behavior::Evolve | Behavior::TryEvolve | Behavior::Lenient => SchemaChangeAction::Apply,
        }
    }
}

fn kinds_of(names: &[&str]) -> Vec<SchemaChangeKind> {
    NAMES.iter().filter(|(name, _)| names.contains(name)).flat_map(|(_, kinds)| *kinds).copied().collect()
}

/// Reads a list of entries of [`NAMES`], and reports any other word. Returns `None` if the block lacks the key.
fn read_names(options: &mut Options, key: &'static str) -> Option<Vec<&'static str>> {
    let node = options.node(key)?;
    let mut names = Vec::new();
    for item in node.items() {
        let text = match &item.value {
            Value::Text { text, .. } => text.as_str(),
            Value::Empty | Value::Unresolved(_) => "",
            Value::List(_) | Value::Map(_) => "[...]",
        };
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            if let Some((name, _)) = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
                names.push(*name);
                continue;
            }
            let problem = Problem::error(format!("`{word:.80}` in `{key}` is no kind of schema change")).about(word);
            options.report(key, problem.fix(did_you_mean(word, NAMES.iter().map(|(name, _)| *name))));
        }
    }
    Some(names)
}
