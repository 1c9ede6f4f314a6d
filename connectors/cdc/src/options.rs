//! The options that every database source has, and the checks that go with them.

use std::collections::BTreeSet;

use pipeline_api::{
    ChangeMode, Code, ColumnType, Declared, Error, ExcludedColumn, HeldBack, Inspection, Options, Place, Problem,
    Selector, ShardAssignment, SourceState, TableId, TableProperties, Warning, closest, did_you_mean,
};

use crate::help;
use crate::type_mapping::TypeMapping;

/// The way on when the log cannot be continued.
pub const SKIP_LOG: &str =
    "`pipeline resnapshot FILE --skip-log` makes the next run copy every table again and go on from the present";

/// Options that tune Flink CDC, and have no meaning here.
const IGNORED: &[&str] = &[
    "chunk-key.even-distribution.factor.lower-bound",
    "chunk-key.even-distribution.factor.upper-bound",
    "chunk-meta.group.size",
    "connect.max-retries",
    "connection.pool.size",
    "heartbeat.interval",
    "scan.incremental.close-idle-reader.enabled",
    "scan.incremental.snapshot.backfill.skip",
    "scan.incremental.snapshot.chunk.key-column",
    "scan.incremental.snapshot.unbounded-chunk-first.enabled",
    "scan.snapshot.fetch.size",
    "server-time-zone",
    "split-key.even-distribution.factor.lower-bound",
    "split-key.even-distribution.factor.upper-bound",
];

const METADATA: &[&str] = &["op_ts", "row_kind", "database_name", "schema_name", "table_name"];

#[derive(Debug, Clone)]
pub struct CaptureOptions {
    pub tables: Selector,
    /// Where `tables` stands.
    pub place: Place,
    excluded: Selector,
    append_only: Selector,
    paused: BTreeSet<TableId>,
    pub split: Option<ShardAssignment>,
    /// These two match a [`column_path`].
    text_columns: Selector,
    pub excluded_columns: Selector,
    pub type_mapping: TypeMapping,
    /// The most rows in a range. Ranges of wide rows have fewer.
    pub range_rows: u64,
    pub rows_per_second: Option<u64>,
    pub metadata: Vec<String>,
}

impl CaptureOptions {
    /// Reads the options of a SQL database. A source reads its own `debezium.` options first, because the rest are
    /// refused here.
    pub fn read(options: &mut Options, example: &str) -> Self {
        let tables = options.require("tables", example).selector("tables").unwrap_or_default();
        let capture = Self {
            type_mapping: TypeMapping::read(options),
            text_columns: read_column_patterns(options, "text-columns"),
            excluded_columns: read_column_patterns(options, "columns.exclude"),
            ..Self::read_without_columns(options, tables)
        };
        options.choice("schema-change.enabled", &[("true", ())]);
        options.ignore(IGNORED);
        options.refuse(&["debezium.", "jdbc.properties."]);
        capture
    }

    /// Reads the options that need no catalog of columns. The caller has read `tables`.
    pub fn read_without_columns(options: &mut Options, tables: Selector) -> Self {
        options.explain(help::CAPTURE);
        let capture = Self {
            tables,
            place: options.place("tables"),
            excluded: options.selector("tables.exclude").unwrap_or_default(),
            append_only: options.selector("append-only-tables").unwrap_or_default(),
            type_mapping: TypeMapping::default(),
            paused: BTreeSet::new(),
            split: None,
            text_columns: Selector::default(),
            excluded_columns: Selector::default(),
            range_rows: options.number("scan.incremental.snapshot.chunk.size", 1..=u32::MAX.into()).unwrap_or(100_000),
            rows_per_second: options.number("scan.snapshot.rows-per-second", 1..=u32::MAX.into()),
            metadata: options.words("metadata.list").unwrap_or_default(),
        };
        for name in capture.metadata.iter().filter(|name| !METADATA.contains(&name.as_str())) {
            let problem = Problem::error(format!("unknown metadata column `{name:.80}` in `metadata.list`"));
            options.report("metadata.list", problem.about(name).fix(did_you_mean(name, METADATA)));
        }
        capture
    }

    /// `parts` is how many an id has.
    pub fn declared(&self, parts: usize) -> Declared<'_> {
        Declared::Patterns { tables: &self.tables, excluded: &self.excluded, parts, place: self.place }
    }

    pub fn table_properties(&self, id: &TableId, database: Option<String>) -> TableProperties {
        let is_append_only = self.is_append_only(id);
        let change_mode = if is_append_only { ChangeMode::Appends } else { ChangeMode::Changes };
        TableProperties {
            is_append_only,
            database,
            metadata: self.metadata.clone(),
            ..TableProperties::of(change_mode)
        }
    }

    pub fn is_append_only(&self, id: &TableId) -> bool {
        self.append_only.matches(id)
    }

    pub fn has_append_only_tables(&self) -> bool {
        !self.append_only.patterns().is_empty()
    }

    /// Excludes the tables that are paused.
    pub fn leave_out_paused(&mut self, saved: Option<&SourceState>) {
        self.paused = saved.map(|saved| saved.paused.clone()).unwrap_or_default();
    }

    pub fn excludes(&self, id: &TableId) -> bool {
        self.excluded.matches(id) || self.paused.contains(id)
    }

    /// Whether the file names it, for this shard or another.
    pub fn selects(&self, id: &TableId) -> bool {
        self.tables.matches(id) && !self.excludes(id)
    }

    pub fn takes(&self, id: &TableId) -> bool {
        self.selects(id) && self.split.as_ref().is_none_or(|split| split.has_table(id))
    }

    /// For a table that the file asks for by name, and that has gone on under a name which the file does not select.
    pub fn lost_by_rename(&self, old: &TableId, new: &TableId) -> Option<HeldBack> {
        (self.names_outright(old) && self.takes(old) && !self.selects(new)).then(|| HeldBack {
            table: old.clone(),
            reason: format!("it has been renamed to {new}, which `tables` does not select"),
            fix: "put its new name in `tables`, or take the old one out".to_owned(),
        })
    }

    /// Whether a pattern with no wildcard matches it.
    pub fn names_outright(&self, id: &TableId) -> bool {
        self.tables.names_outright(id)
    }

    /// The type that a column is delivered in.
    pub fn column_type(&self, table: &TableId, column: &str, own: &ColumnType) -> ColumnType {
        if self.text_columns.matches(&column_path(table, column)) { ColumnType::Text } else { own.clone() }
    }

    /// Returns the column if `columns.exclude` matches it by these names.
    pub fn excluded_column(&self, table: &TableId, column: &str) -> Option<ExcludedColumn> {
        let matched_as = column_path(table, column);
        self.still_excludes(&matched_as).then(|| ExcludedColumn { name: column.to_owned(), matched_as })
    }

    /// Whether a pattern of `columns.exclude` is for this table, whatever its columns.
    pub fn may_exclude_columns_of(&self, table: &TableId) -> bool {
        self.excluded_columns.patterns().iter().any(|pattern| pattern.matches_all_but_last(&column_path(table, "")))
    }

    /// Whether the file excludes a column with this [`ExcludedColumn::matched_as`].
    pub fn still_excludes(&self, matched_as: &TableId) -> bool {
        self.excluded_columns.matches(matched_as)
    }

    /// A problem for each pattern of `columns.exclude` that matches no column. A misspelt one would hide nothing, so a name
    /// is an error at a first start, unless the server may be hiding the column or another shard may have it.
    pub fn unmatched_exclusions(&self, found: &Inspection, sees_all: bool) -> Vec<Problem> {
        let mut problems = Vec::new();
        for pattern in self.excluded_columns.patterns() {
            let mut excluded = found.notes.values().flat_map(|notes| &notes.excluded);
            if excluded.any(|column| pattern.matches(&column.matched_as)) {
                continue;
            }
            let schemas = found.tables.iter().map(|table| &table.schema);
            let paths = schemas.flat_map(|table| table.names().map(|name| column_path(&table.id, name).to_string()));
            let message = format!("`{}` in `columns.exclude` matches no column", pattern.text);
            let is_mistake = sees_all && self.split.is_none() && pattern.is_literal();
            let problem =
                if is_mistake { Problem::error(message) } else { Problem::warning(Warning::UnmatchedPattern, message) };
            problems.push(problem.at(self.place).fix(did_you_mean(&pattern.text, paths)));
        }
        problems
    }

    /// Patterns that match none of the server's tables. `prefix` makes an id into a pattern. `known` are the tables that
    /// have been captured, which may have been dropped since.
    pub fn unmatched_patterns(&self, existing: &[TableId], prefix: &str, known: &[&TableId]) -> Vec<Problem> {
        let names: Vec<String> = existing.iter().map(|id| format!("{prefix}{id}")).collect();
        let takes_none = !existing.iter().any(|id| self.selects(id));
        let mut problems = Vec::new();
        for pattern in self.tables.patterns().iter().filter(|pattern| !existing.iter().any(|id| pattern.matches(id))) {
            let message = format!("`{}` matches no table", pattern.text);
            let is_mistake = !known.iter().any(|id| pattern.matches(id)) && (pattern.is_literal() || takes_none);
            let mut problem =
                if is_mistake { Problem::error(message) } else { Problem::warning(Warning::UnmatchedPattern, message) };
            problem.fix =
                closest(&pattern.text, names.iter().map(String::as_str)).map(|name| format!("did you mean `{name}`?"));
            problems.push(problem.at(self.place));
        }
        for pattern in
            self.append_only.patterns().iter().filter(|pattern| !existing.iter().any(|id| pattern.matches(id)))
        {
            let message = format!("`{}` in `append-only-tables` matches no table", pattern.text);
            let is_mistake = known.is_empty() && pattern.is_literal();
            let problem =
                if is_mistake { Problem::error(message) } else { Problem::warning(Warning::UnmatchedPattern, message) };
            problems.push(problem.at(self.place).fix(did_you_mean(&pattern.text, &names)));
        }
        if takes_none && problems.is_empty() && known.is_empty() {
            problems.push(Problem::error("`tables.exclude` leaves no table to capture").at(self.place));
        }
        problems
    }

    /// Adds a table's problems to `all`, and returns whether it is to be captured. A stray table must not keep a pipeline
    /// from resuming, so one that `may_wait` is only held back for its errors.
    pub fn admit(&self, id: &TableId, may_wait: bool, problems: Vec<Problem>, all: &mut Vec<Problem>) -> bool {
        if !may_wait || !problems.iter().any(Problem::is_error) {
            all.extend(problems.into_iter().map(|problem| problem.at(self.place).of_table(id)));
            return true;
        }
        let errors = problems.into_iter().filter(Problem::is_error);
        all.extend(errors.map(|error| HeldBack::because_of(id, error).warning().at(self.place)));
        false
    }
}

fn read_column_patterns(options: &mut Options, key: &'static str) -> Selector {
    let selector = options.selector(key).unwrap_or_default();
    if let Some(short) = selector.patterns().iter().find(|pattern| pattern.parts.len() != 3) {
        let problem = Problem::error(format!("`{}` must be a table's id and a column", short.text));
        options.report(key, problem.fix("write it as `public.orders.amount`"));
    }
    selector
}

/// The last two parts of a table's id, and a column.
fn column_path(table: &TableId, column: &str) -> TableId {
    TableId::new([table.namespace().last().map_or("", String::as_str), table.name(), column])
}

/// The error for a table whose key has a column that `columns.exclude` matches.
pub fn excluded_key_column(table: &TableId, column: &str) -> Problem {
    Problem::error(format!("column {column} is in the key of {table}, and `columns.exclude` matches it"))
        .with_code(Code::UnsupportedTable)
        .fix("take it out of `columns.exclude`, and mask it in a transform")
        .of_table(table)
}

/// The error for a savepoint whose tables cannot be handed to other shards.
pub fn unsettled() -> Error {
    let message = "a shard was still copying, catching up or inside a large transaction at its savepoint";
    Error::new(Code::InvalidRequest, message).with_fix("let every shard catch up, and take the savepoints again")
}
