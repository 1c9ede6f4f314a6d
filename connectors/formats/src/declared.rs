//! A table that the pipeline file declares, because its source has no catalog.

use std::sync::Arc;

use pipeline_api::{
    ChangeMode, Column, ColumnType, FoundTable, Options, Problem, Selector, TableId, TableSchema, Value, did_you_mean,
};
use pipeline_expressions::{ColumnDefinition, Sql, parse_columns, parse_definitions};

use crate::help;
use crate::read::{CsvFormat, DeclaredModes, Metadata, ProtobufSchema, WriterSchema};

const KEY_FIELDS: &str = "key.fields";
const PRIMARY_KEYS: &str = "primary-keys";

/// The value of a table's `format`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeclaredFormat {
    Json,
    Csv,
    /// The whole record is the value of one column.
    Raw,
    DebeziumJson,
    CanalJson,
    MaxwellJson,
    AvroConfluent,
    Protobuf,
}

const TOPIC_FORMATS: &[(&str, DeclaredFormat)] = &[
    ("json", DeclaredFormat::Json),
    ("csv", DeclaredFormat::Csv),
    ("raw", DeclaredFormat::Raw),
    ("debezium-json", DeclaredFormat::DebeziumJson),
    ("canal-json", DeclaredFormat::CanalJson),
    ("maxwell-json", DeclaredFormat::MaxwellJson),
    ("avro-confluent", DeclaredFormat::AvroConfluent),
    ("protobuf", DeclaredFormat::Protobuf),
];
/// A file has lines, and so no binary format.
const FILE_FORMATS: &[(&str, DeclaredFormat)] = TOPIC_FORMATS.split_at(6).0;

impl DeclaredFormat {
    pub fn name(self) -> &'static str {
        TOPIC_FORMATS.iter().find(|(_, format)| *format == self).map_or("", |(name, _)| name)
    }

    /// Whether its records may be updates and deletes.
    pub(crate) fn has_changes(self) -> bool {
        matches!(self, Self::DebeziumJson | Self::CanalJson | Self::MaxwellJson | Self::AvroConfluent)
    }

    fn may_be_debeziums(self) -> bool {
        matches!(self, Self::Json | Self::DebeziumJson | Self::AvroConfluent)
    }
}

#[derive(Debug, Clone)]
pub struct DeclaredTable {
    /// It has no columns while those have yet to be found in the records.
    pub schema: Arc<TableSchema>,
    pub format: DeclaredFormat,
    /// The columns that each record's key is made of, if the file says.
    pub key_fields: Vec<usize>,
    /// The file gives no columns, so they follow the records' own schemas.
    pub follows_records: bool,
    /// The file's `primary-keys`.
    pub(crate) key_names: Vec<String>,
    pub origin: Option<Selector>,
    pub csv: CsvFormat,
    pub(crate) modes: DeclaredModes,
    /// For each declared column, see [`ColumnDefinition::fraction_digits`].
    pub(crate) fraction_digits: Vec<Option<u8>>,
    /// The indexes of the columns that hold metadata.
    pub(crate) metadata: Vec<(usize, Metadata)>,
    pub(crate) has_binary_keys: bool,
    /// The file says that PostgreSQL logs whole old rows, so Debezium has put no fillers into them.
    pub(crate) has_whole_old_rows: bool,
    /// The schema of every record, if the file names one.
    pub(crate) writer: Option<Arc<WriterSchema>>,
}

impl DeclaredTable {
    /// A table of which nothing is known but its columns and its format.
    pub fn plain(schema: Arc<TableSchema>, format: DeclaredFormat) -> Self {
        Self {
            schema,
            format,
            key_fields: Vec::new(),
            follows_records: false,
            key_names: Vec::new(),
            origin: None,
            csv: CsvFormat::default(),
            modes: DeclaredModes::default(),
            fraction_digits: Vec::new(),
            metadata: Vec::new(),
            has_binary_keys: false,
            has_whole_old_rows: false,
            writer: None,
        }
    }

    /// Reads a table whose records are the lines of a file.
    pub fn read_for_file(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARED_TABLE);
        options.explain(help::DECLARED_FILE);
        let format = options.choice("format", FILE_FORMATS).unwrap_or(DeclaredFormat::Json);
        let has_header = options.flag("csv.header").unwrap_or(true);
        options.require("columns", "id BIGINT, card STRING");
        let mut table = Self::read(options, format)?;
        table.csv.has_header = has_header;
        if !table.metadata.is_empty() {
            options.report("columns", Problem::error("a file's lines have no METADATA").fix("remove those columns"));
        }
        Some(table)
    }

    /// Reads a table whose records are in a topic, where they have keys and may be binary.
    pub fn read_for_topic(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARED_TABLE);
        let format = options.choice("format", TOPIC_FORMATS).unwrap_or(DeclaredFormat::Json);
        let key_words = options.words(KEY_FIELDS);
        let has_binary_keys = options.choice("key.format", &[("json", false), ("raw", true)]);
        let protobuf = ProtobufSchema::read(options);
        if key_words.is_some() && format == DeclaredFormat::AvroConfluent {
            options.report(KEY_FIELDS, Problem::error("`key.fields` does not go with Avro keys").fix("remove it"));
        }
        if key_words.is_some() || !(format.may_be_debeziums() || format == DeclaredFormat::Protobuf) {
            options.require("columns", "id BIGINT, card STRING");
        }

        let mut table = Self::read(options, format)?;
        table.has_binary_keys = has_binary_keys.unwrap_or(false);
        table.use_protobuf(protobuf, options);
        let key_names = key_words.iter().flatten().flat_map(|word| word.split(';'));
        table.key_fields = find_columns(options, KEY_FIELDS, key_names, &table.schema)?;
        Some(table)
    }

    /// Reads a table whose records are in a stream, where they may be binary but have no offsets and no headers.
    pub fn read_for_stream(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARED_TABLE);
        options.explain(help::DECLARED_STREAM);
        let format = options.choice("format", TOPIC_FORMATS).unwrap_or(DeclaredFormat::Json);
        let protobuf = ProtobufSchema::read(options);
        if format != DeclaredFormat::Protobuf || !options.has("protobuf.file") {
            options.require("columns", "id BIGINT, card STRING");
        }

        let mut table = Self::read(options, format)?;
        table.use_protobuf(protobuf, options);
        if table.metadata.iter().any(|(_, metadata)| matches!(metadata, Metadata::Offset | Metadata::Header(_))) {
            let problem = Problem::error("a stream's records have no offset and no headers");
            options.report("columns", problem.fix("use the METADATA `key`, `timestamp`, `topic` or `partition`"));
        }
        Some(table)
    }

    /// Takes the schema that the file names, and its fields if the file gives no columns.
    fn use_protobuf(&mut self, schema: Option<ProtobufSchema>, options: &mut Options) {
        self.writer = schema.filter(|_| self.format == DeclaredFormat::Protobuf).map(|schema| Arc::new(schema.into()));
        if let Some(writer) = self.writer.clone().filter(|_| self.follows_records) {
            self.follows_records = false;
            match self.with_fields(&writer.shape().fields, &[]) {
                Ok(schema) => self.schema = schema,
                Err(problem) => options.report(PRIMARY_KEYS, problem),
            }
        }
    }

    /// Whether the file says that its records update or delete rows. Avro's may also be events.
    pub fn retracts(&self) -> bool {
        let is_keyed = !self.schema.key.is_empty() || !self.key_names.is_empty();
        let may_be_events = self.format == DeclaredFormat::AvroConfluent && self.origin.is_none();
        is_keyed || (self.format.has_changes() && !may_be_events)
    }

    /// Reads the keys that files and topics share.
    fn read(options: &mut Options, format: DeclaredFormat) -> Option<Self> {
        let id = options.require("name", "orders").table_id("name");
        let key_names = read_key_names(options);
        let definitions = Sql::read(options, "columns", parse_definitions);
        let origin = options.selector("origin");
        let has_whole_old_rows =
            options.choice("replica-identity", &[("default", false), ("full", true)]) == Some(true);
        let modes = DeclaredModes::read(options);
        let csv = CsvFormat::read(options);
        note_unused_keys(options, format);

        let follows_records = !options.has("columns");
        let definitions = if follows_records { Vec::new() } else { definitions?.value };
        let fraction_digits = definitions.iter().map(|definition| definition.fraction_digits).collect();
        let metadata = read_metadata(options, &definitions);
        let columns = definitions.into_iter().map(|definition| definition.column).collect();
        let schema = assemble(options, id?, columns, if follows_records { &[] } else { &key_names })?;

        let plain = Self { has_whole_old_rows, ..Self::plain(schema, format) };
        let table = Self { follows_records, key_names, origin, csv, modes, fraction_digits, metadata, ..plain };
        if let Some(problem) = table.check_columns() {
            options.report("columns", problem);
        }
        Some(table)
    }

    fn check_columns(&self) -> Option<Problem> {
        let types: Vec<&ColumnType> = self.value_columns().map(|index| &self.schema.columns[index].ty).collect();
        let is_raw_column = matches!(types[..], [ColumnType::Text | ColumnType::Bytes]);
        if self.format == DeclaredFormat::Raw && !self.follows_records && !is_raw_column {
            return Some(
                Problem::error("a `raw` record is one value").fix("declare one STRING or BYTES beside any METADATA"),
            );
        }
        let is_always_change = self.format.has_changes() && self.format != DeclaredFormat::AvroConfluent;
        (is_always_change && self.schema.key.is_empty() && !self.metadata.is_empty()).then(|| {
            Problem::error("a delete could not find its row, since METADATA differs in each record")
                .fix("give the table `primary-keys`")
        })
    }

    /// The indexes of the columns that a record's value has.
    pub(crate) fn value_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.schema.columns.len()).filter(|index| self.metadata.iter().all(|(column, _)| column != index))
    }

    /// Reports an empty list of tables, and a name that is given twice.
    pub fn check_all<'a>(tables: impl Iterator<Item = &'a Self>, options: &mut Options) {
        let mut seen: Vec<&TableId> = Vec::new();
        for table in tables {
            let id = &table.schema.id;
            if seen.contains(&id) {
                let problem = Problem::error(format!("table {id} is declared twice"));
                options.report("tables", problem.fix("give each its own name; a `route` can merge them"));
                break;
            }
            seen.push(id);
        }

        if options.has("tables")
            && let Some(node) = options.node("tables")
            && (node.items().is_empty() || matches!(node.value, Value::Empty))
        {
            let problem = Problem::error("`tables` is empty");
            options.report("tables", problem.fix("declare a table, with `name` and `columns`"));
        }
    }

    pub fn id(&self) -> &TableId {
        &self.schema.id
    }

    /// Whether a schema registry has the records' schemas.
    pub fn needs_registry(&self) -> bool {
        matches!(self.format, DeclaredFormat::AvroConfluent | DeclaredFormat::Protobuf) && self.writer.is_none()
    }

    /// Whether the table needs what a record's key holds, and that key may have a schema in a registry.
    pub fn reads_key_schema(&self, is_tombstone: bool) -> bool {
        let is_decoded = |(column, metadata): &(usize, Metadata)| {
            *metadata == Metadata::Key && self.schema.columns[*column].ty != ColumnType::Bytes
        };
        let may_have_schema = matches!(self.format, DeclaredFormat::AvroConfluent | DeclaredFormat::Protobuf);
        let is_read = (is_tombstone && !self.schema.key.is_empty()) || self.metadata.iter().any(is_decoded);
        may_have_schema && !self.has_binary_keys && is_read
    }

    /// Whether Flink's formats would read the same rows with the same options.
    pub fn has_only_plain_options(&self) -> bool {
        let has_json = |ty: &ColumnType| ty.to_string().contains("JSON");
        !self.follows_records
            && self.metadata.is_empty()
            && self.origin.is_none()
            && self.modes == DeclaredModes::default()
            && !self.schema.columns.iter().any(|column| has_json(&column.ty))
    }

    /// Whether a schema that was found in the records earlier still has the key that the file names.
    pub fn accepts_found(&self, schema: &TableSchema) -> bool {
        let has_same_key = schema.key_columns().map(|column| &column.name).eq(&self.key_names);
        self.follows_records && schema.id == *self.id() && (self.key_names.is_empty() || has_same_key)
    }

    pub fn change_mode(&self) -> ChangeMode {
        if !self.schema.key.is_empty() {
            // Whoever wrote the records may have sent a row twice.
            ChangeMode::Upserts
        } else if self.format.has_changes() {
            ChangeMode::Changes
        } else {
            ChangeMode::Appends
        }
    }

    pub fn key_field_names(&self) -> Vec<String> {
        self.key_fields.iter().map(|&index| self.schema.columns[index].name.clone()).collect()
    }

    /// The table as an inspection reports it. Nothing is known of it beyond what the file says.
    pub fn to_found(&self) -> FoundTable {
        FoundTable { schema: self.schema.clone(), estimated_rows: None, old_rows_fix: None }
    }
}

/// Reads `name`, `columns` and `primary-keys`.
pub fn read_schema(options: &mut Options) -> Option<Arc<TableSchema>> {
    options.require("name", "orders").require("columns", "id BIGINT, card STRING");
    let id = options.table_id("name");
    let key_names = read_key_names(options);
    let columns = Sql::read(options, "columns", parse_columns)?.value;
    assemble(options, id?, columns, &key_names)
}

fn read_key_names(options: &mut Options) -> Vec<String> {
    options.words(PRIMARY_KEYS).iter().flatten().map(|name| name.trim().trim_matches('`').to_owned()).collect()
}

fn read_metadata(options: &mut Options, definitions: &[ColumnDefinition]) -> Vec<(usize, Metadata)> {
    let mut columns = Vec::new();
    for (index, definition) in definitions.iter().enumerate() {
        match definition.metadata.as_deref().map(|name| Metadata::parse(name, &definition.column.ty)) {
            Some(Ok(metadata)) => columns.push((index, metadata)),
            Some(Err(problem)) => options.report("columns", problem),
            None => {}
        }
    }
    columns
}

fn note_unused_keys(options: &mut Options, format: DeclaredFormat) {
    let uses = [
        (&["origin"][..], format.has_changes()),
        (&["replica-identity"], format.may_be_debeziums() && format.has_changes()),
        (&["decimal.handling.mode", "time.precision.mode", "binary.handling.mode"], format.may_be_debeziums()),
        (&["csv.field-delimiter", "csv.null-literal", "csv.header"], format == DeclaredFormat::Csv),
        (&["protobuf.file", "protobuf.message"], format == DeclaredFormat::Protobuf),
    ];
    for key in uses.into_iter().filter(|(_, is_used)| !is_used).flat_map(|(keys, _)| keys) {
        if options.has(key) {
            options.report(key, Problem::note(format!("`{key}` has no effect with `format: {}`", format.name())));
        }
    }
}

fn assemble(
    options: &mut Options,
    id: TableId,
    mut columns: Vec<Column>,
    key_names: &[String],
) -> Option<Arc<TableSchema>> {
    for index in 0..columns.len() {
        columns[index].id = Column::id_by_name(0, &columns[index].name, &columns[..index]);
    }

    let mut schema = TableSchema { id, columns, key: Vec::new() };
    schema.key = find_columns(options, PRIMARY_KEYS, key_names.iter().map(String::as_str), &schema)?;
    for &index in &schema.key {
        schema.columns[index].nullable = false;
    }
    Some(Arc::new(schema))
}

/// The indexes of the columns that the option `key` names. The first name that is unknown is reported.
fn find_columns<'a>(
    options: &mut Options,
    key: &'static str,
    names: impl Iterator<Item = &'a str>,
    schema: &TableSchema,
) -> Option<Vec<usize>> {
    let mut indexes = Vec::new();
    for name in names {
        let name = name.trim().trim_matches('`');
        let Some(index) = schema.position(name) else {
            let problem = Problem::error(format!("unknown column `{name}` in `{key}`")).about(name);
            options.report(key, problem.fix(did_you_mean(name, schema.names())));
            return None;
        };
        indexes.push(index);
    }
    Some(indexes)
}
