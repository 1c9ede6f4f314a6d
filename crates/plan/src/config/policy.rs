//! What a sink does with each kind of schema change.

use pipeline_api::{Options, Problem, Value, did_you_mean};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behavior {
    Exception,
    Evolve,
    TryEvolve,
    Lenient,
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
pub enum Kind {
    AddColumn,
    AlterColumnType,
    DropColumn,
    RenameColumn,
    TruncateTable,
    DropTable,
}

/// Flink CDC's names for the kinds and their families. Tables are always created, and comments are never carried.
const NAMES: &[(&str, &[Kind])] = {
    use Kind::*;
    &[
        ("add.column", &[AddColumn]),
        ("alter.column.type", &[AlterColumnType]),
        ("drop.column", &[DropColumn]),
        ("rename.column", &[RenameColumn]),
        ("truncate.table", &[TruncateTable]),
        ("drop.table", &[DropTable]),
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
pub enum Verdict {
    Apply,
    Skip,
    Stop,
}

#[derive(Debug, Clone)]
pub struct Policy {
    pub behavior: Behavior,
    /// `None` for every kind but `drop.table`, which deletes data.
    included: Option<Vec<Kind>>,
    excluded: Vec<Kind>,
}

impl Policy {
    pub fn new(behavior: Behavior) -> Self {
        let excluded =
            if behavior == Behavior::Lenient { vec![Kind::TruncateTable, Kind::DropTable] } else { Vec::new() };
        Self { behavior, included: None, excluded }
    }

    pub fn read(options: &mut Options, behavior: Behavior) -> Self {
        let included = read_names(options, "include.schema.changes").filter(|names| !names.is_empty());
        let excluded = read_names(options, "exclude.schema.changes");
        if excluded.iter().flatten().any(|(name, _)| ["create.table", "create"].contains(name)) {
            options
                .report("exclude.schema.changes", Problem::note("missing tables and topics are created all the same"));
        }
        let kinds = |names: Vec<(&str, &[Kind])>| names.into_iter().flat_map(|(_, kinds)| kinds).copied().collect();
        Self { behavior, included: included.map(kinds), excluded: excluded.map_or(Self::new(behavior).excluded, kinds) }
    }

    pub fn verdict(&self, kind: Kind) -> Verdict {
        let is_included = self.included.as_ref().map_or(kind != Kind::DropTable, |included| included.contains(&kind));
        match self.behavior {
            _ if !is_included || self.excluded.contains(&kind) => Verdict::Skip,
            Behavior::Exception => Verdict::Stop,
            Behavior::Ignore => Verdict::Skip,
            Behavior::Evolve | Behavior::TryEvolve | Behavior::Lenient => Verdict::Apply,
        }
    }
}

fn read_names(options: &mut Options, key: &'static str) -> Option<Vec<(&'static str, &'static [Kind])>> {
    let node = options.node(key)?;
    let mut names = Vec::new();
    for item in node.items() {
        let text = match &item.value {
            Value::Text { text, .. } => text.as_str(),
            Value::Empty | Value::Unresolved(_) => "",
            Value::List(_) | Value::Map(_) => "[...]",
        };
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            if let Some(named) = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
                names.push(*named);
                continue;
            }
            let problem = Problem::error(format!("`{word:.80}` in `{key}` is no kind of schema change")).about(word);
            options.report(key, problem.fix(did_you_mean(word, NAMES.iter().map(|(name, _)| *name))));
        }
    }
    Some(names)
}
