//! The option `type-mapping`, which gives the columns of a source type another type than the usual one.
//!
//! A source reads and emits its usual types, and only declares the mapped ones. The engine converts each batch, since
//! that is where a value that does not fit can fail its row.

use std::sync::Arc;

use pipeline_api::{Code, ColumnType, Options, Problem, TableSchema, TypeHint, Value, cast, parse_type};

const KEY: &str = "type-mapping";

/// Each list has the names of one type. The first is the one that the catalogs use.
const SYNONYMS: &[&[&str]] = &[
    &["numeric", "decimal"],
    &["integer", "int", "int4"],
    &["bigint", "int8"],
    &["smallint", "int2"],
    &["real", "float4"],
    &["double precision", "double", "float8"],
    &["boolean", "bool"],
    &["character varying", "varchar"],
    &["character", "char"],
    &["timestamp without time zone", "timestamp"],
    &["timestamp with time zone", "timestamptz"],
    &["time without time zone", "time"],
];

/// A source's type, such as `decimal(20, 0) unsigned`.
#[derive(Debug, Clone, PartialEq)]
struct SourceType {
    name: String,
    is_unsigned: bool,
    /// What stands in the parentheses, with no spaces.
    size: String,
}

impl SourceType {
    fn parse(text: &str) -> Self {
        let text = text.to_lowercase();
        let (before, rest) = text.split_once('(').unwrap_or((&text, ""));
        let (size, after) = rest.rsplit_once(')').unwrap_or_default();

        let mut words: Vec<&str> = before.split_whitespace().chain(after.split_whitespace()).collect();
        let is_unsigned = words.contains(&"unsigned");
        words.retain(|word| !["unsigned", "zerofill"].contains(word));
        let name = words.join(" ");
        let name = SYNONYMS.iter().find(|names| names.contains(&&*name)).map_or(name, |names| names[0].to_owned());
        Self { name, is_unsigned, size: size.replace(' ', "") }
    }
}

#[derive(Debug, Clone, Default)]
pub struct TypeMapping(Vec<(SourceType, ColumnType)>);

impl TypeMapping {
    pub fn read(options: &mut Options) -> Self {
        let entries = match options.node(KEY).map(|node| &node.value) {
            None | Some(Value::Empty | Value::Unresolved(_)) => &[][..],
            Some(Value::Map(entries)) => entries,
            Some(Value::Text { .. } | Value::List(_)) => {
                let problem = Problem::error(format!("`{KEY}` takes a block of types"));
                options.report(KEY, problem.fix("write `numeric: DECIMAL(38, 9)` on an indented line below it"));
                &[]
            }
        };

        let mut mapping = Vec::new();
        for entry in entries {
            let Value::Text { text, .. } = &entry.node.value else {
                let problem = Problem::error(format!("`{:.80}` in `{KEY}` needs a type", entry.key));
                options.push(problem.at(entry.place).fix("write one such as `BIGINT`, in quotes inside braces"));
                continue;
            };
            match parse_type(text) {
                Ok(ty) => mapping.push((SourceType::parse(&entry.key), ty)),
                Err(error) => {
                    let problem = Problem::error(format!("{} `{text:.80}`", error.message));
                    options.push(problem.at(entry.node.place).fix(error.fix));
                }
            }
        }
        Self(mapping)
    }

    /// A name with no size stands for every size, and one with a size wins over it. PostgreSQL's `numeric` with no size is
    /// a type of its own, which the others should not follow.
    fn find(&self, source_type: &str, has_unsized_numeric: bool) -> Option<usize> {
        let wanted = SourceType::parse(source_type);
        let position = |wanted: &SourceType| self.0.iter().position(|(key, _)| key == wanted);
        let is_exact_only = has_unsized_numeric && wanted.name == "numeric";
        position(&wanted).or_else(|| position(&SourceType { size: String::new(), ..wanted }).filter(|_| !is_exact_only))
    }

    /// The schema with the mapped types. `source_types` has the server's name for each column's type.
    pub fn apply(&self, schema: Arc<TableSchema>, source_types: &SourceTypes) -> Arc<TableSchema> {
        let mut schema = schema;
        for (index, ty) in self.mapped_columns(source_types) {
            if schema.columns[index].ty != *ty {
                let column = &mut Arc::make_mut(&mut schema).columns[index];
                column.ty = ty.clone();
                column.hint = TypeHint::default();
            }
        }
        schema
    }

    /// An error for each column that no value of could take its mapped type, or whose keys that type could merge.
    pub fn problems(&self, schema: &TableSchema, source_types: &SourceTypes) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (index, ty) in self.mapped_columns(source_types) {
            let column = &schema.columns[index];
            let may_round = ty.is_float() && column.ty != *ty;
            // Two texts may spell one number. Those that a database has written for its own numbers never do.
            let is_number = SourceType::parse(&source_types.names[index]).name == "numeric";
            let parses_text = column.ty == ColumnType::Text && *ty != ColumnType::Text && !is_number;
            let obstacle = if !cast::is_convertible(&column.ty, ty) {
                format!("it is read as {}", column.ty)
            } else if (may_round || parses_text) && schema.key.contains(&index) {
                "it is in the key, and two keys could become one".to_owned()
            } else {
                continue;
            };
            let message =
                format!("`{KEY}` cannot give column {} of {} the type {ty}: {obstacle}", column.name, schema.id);
            let fix = "map its type to another, or CAST single columns in a transform";
            problems.push(Problem::error(message).with_code(Code::UnsupportedTable).fix(fix));
        }
        problems
    }

    /// A note for each entry that applies to no column of these tables.
    pub fn unused(&self, tables: impl Iterator<Item = SourceTypes>) -> Vec<Problem> {
        let mut unused: Vec<usize> = (0..self.0.len()).collect();
        for SourceTypes { names, has_unsized_numeric } in tables {
            unused.retain(|entry| names.iter().all(|name| self.find(name, has_unsized_numeric) != Some(*entry)));
        }
        let note = |entry: usize| {
            Problem::note(format!("no column has the type `{}` of `{KEY}` so far", self.0[entry].0.name))
        };
        unused.into_iter().map(note).collect()
    }

    fn mapped_columns(&self, types: &SourceTypes) -> Vec<(usize, &ColumnType)> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let entries = types.names.iter().map(|name| self.find(name, types.has_unsized_numeric));
        entries.enumerate().filter_map(|(column, entry)| Some((column, &self.0[entry?].1))).collect()
    }
}

/// The server's names for the types of a table's columns, in their order.
#[derive(Default)]
pub struct SourceTypes {
    pub names: Vec<String>,
    /// On this server, `numeric` with no size holds any number.
    pub has_unsized_numeric: bool,
}
