//! The keys and the envelopes of one batch.

use std::collections::HashSet;

use pipeline_api::{Change, ChangeBatch, Op, RowError, SourceName, TableId, now_micros};

use super::converter::{Converter, Modes};
use super::{Datum, Encoding, Type, avro, json};

/// What a record says of where it comes from.
#[derive(Debug, Clone, Copy)]
pub struct Origin<'a> {
    pub source: &'a SourceName,
    /// Before the routes.
    pub table: &'a TableId,
    /// Debezium's `topic.prefix`.
    pub server: &'a str,
}

/// A key's or a value's type, and what each such record starts with.
struct Part {
    ty: Type,
    start: Vec<u8>,
}

pub struct Records<'a> {
    batch: &'a ChangeBatch,
    origin: Origin<'a>,
    encoding: Encoding,
    columns: Vec<Converter<'a>>,
    /// In a topic that tables share, the key starts with the table's id.
    is_shared: bool,
    key: Part,
    value: Part,
    now: i64,
}

/// The fields of `source`, with their values for one change. Those that the pipeline does not know are null or zero.
fn source<'a>(origin: &Origin<'a>, change: &Change) -> Vec<(&'static str, &'static str, bool, Datum<'a>)> {
    let Origin { source: SourceName { product, database }, table, server } = *origin;
    let text = |text: &'a str| Datum::Text(text.into());
    let number = |number: u64| Datum::Integer(number as i64);
    let namespace = table.namespace().last().map_or("", String::as_str);
    let is_read = change.op == Op::Read;
    let logged = |value: u64| if is_read { Datum::Null } else { number(value) };
    let mut fields = vec![
        ("version", "string", false, text(env!("CARGO_PKG_VERSION"))),
        ("connector", "string", false, text(if product.is_empty() { "pipeline" } else { product })),
        ("name", "string", false, text(server)),
        ("ts_ms", "int64", false, Datum::Integer(change.time / 1000)),
        ("snapshot", "string", true, text(if is_read { "true" } else { "false" })),
        ("db", "string", false, text(database.as_deref().filter(|_| *product == "postgresql").unwrap_or(namespace))),
        ("sequence", "string", true, Datum::Null),
        ("ts_us", "int64", true, Datum::Integer(change.time)),
        ("ts_ns", "int64", true, Datum::Integer(change.time.saturating_mul(1000))),
    ];
    match *product {
        "postgresql" => fields.extend([
            ("schema", "string", false, text(namespace)),
            ("table", "string", false, text(table.name())),
            ("txId", "int64", true, logged(change.transaction)),
            ("lsn", "int64", true, logged(change.position)),
            ("xmin", "int64", true, Datum::Null),
            ("origin", "string", true, Datum::Null),
            ("origin_lsn", "int64", true, Datum::Null),
        ]),
        "mysql" => fields.extend([
            ("table", "string", true, text(table.name())),
            ("server_id", "int64", false, number(0)),
            ("gtid", "string", true, Datum::Null),
            ("file", "string", false, Datum::Text(format!("binlog.{:06}", change.position >> 40).into())),
            ("pos", "int64", false, number(change.position & ((1 << 40) - 1))),
            ("row", "int32", false, number(0)),
            ("thread", "int64", true, Datum::Null),
            ("query", "string", true, Datum::Null),
        ]),
        _ => fields.push(("table", "string", true, text(table.name()))),
    }
    fields
}

fn envelope(name: &str, row: Type, origin: &Origin) -> Type {
    let field = |(name, kind, is_optional, _)| {
        let ty = Type { is_optional, ..Type::plain(kind) };
        let allowed = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";
        (name, if name == "snapshot" { ty.named("io.debezium.data.Enum").with("allowed", allowed) } else { ty })
    };
    let product = if origin.source.product.is_empty() { "pipeline" } else { origin.source.product };
    let source = Type::record("", source(origin, &Change::default()).into_iter().map(field))
        .named(&format!("io.debezium.connector.{product}.Source"));
    let long = || Type::plain("int64");
    let transaction =
        Type::record("", [("id", Type::plain("string")), ("total_order", long()), ("data_collection_order", long())]);
    let fields = [
        ("before", row.clone()),
        ("after", row),
        ("source", source),
        ("transaction", transaction.named("event.block").optional()),
        ("op", Type::plain("string")),
    ];
    let times = ["ts_ms", "ts_us", "ts_ns"].map(|name| (name, long().optional()));
    Type { version: Some(2), ..Type::record(format!("{name}.Envelope"), fields.into_iter().chain(times)) }
}

impl Part {
    fn new(ty: Type, encoding: Encoding) -> Self {
        let mut start = Vec::new();
        match encoding {
            Encoding::Json { has_schemas: true } => {
                start.extend_from_slice(br#"{"schema":"#);
                json::schema(&ty, None, &mut start);
                start.extend_from_slice(br#","payload":"#);
            }
            Encoding::Json { has_schemas: false } => {}
            Encoding::Avro => start.extend([0; 5]),
        }
        Self { ty, start }
    }

    fn write(&self, encoding: Encoding, datum: &Datum, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.start);
        if encoding == Encoding::Avro {
            avro::value(&self.ty, datum, out)
        } else {
            json::value(&self.ty, datum, out)
        }
        out.extend((encoding == Encoding::Json { has_schemas: true }).then_some(b'}'));
    }
}

impl<'a> Records<'a> {
    /// `name` is what the names of its schemas start with.
    pub fn new(
        batch: &'a ChangeBatch,
        (encoding, modes): (Encoding, Modes),
        name: &str,
        origin: Origin<'a>,
        is_shared: bool,
    ) -> Self {
        let schema = &batch.schema;
        let convert = |(column, array): (&pipeline_api::Column, &'a arrow_array::ArrayRef)| {
            let mut converter = Converter::new(&column.ty, column.hint.0.as_deref(), array.as_ref(), modes);
            converter.ty.is_optional = column.nullable;
            converter
        };
        let columns: Vec<_> = schema.columns.iter().zip(batch.rows.columns()).map(convert).collect();
        let field = |index: usize| (schema.columns[index].name.clone(), columns[index].ty.clone());
        let key = is_shared
            .then(|| ("TableId".to_owned(), Type::plain("string")))
            .into_iter()
            .chain(schema.key.iter().copied().map(field));
        let row = Type::record(format!("{name}.Value"), (0..columns.len()).map(field)).optional();
        let key = Part::new(Type::record(format!("{name}.Key"), key), encoding);
        let value = Part::new(envelope(name, row, &origin), encoding);
        Self { batch, origin, encoding, columns, is_shared, key, value, now: now_micros() }
    }

    /// The columns that Avro would give one name.
    pub fn clashing_names(schema: &pipeline_api::TableSchema) -> impl Iterator<Item = &str> {
        let mut seen = HashSet::new();
        schema.names().filter(move |name| !seen.insert(avro::adjusted(name)))
    }

    pub fn has_key(&self) -> bool {
        self.is_shared || !self.batch.schema.key.is_empty()
    }

    /// Of the key and of the value.
    pub fn avro_schemas(&self) -> [String; 2] {
        [&self.key, &self.value].map(|part| avro::schema(&part.ty, &mut HashSet::new()).to_string())
    }

    /// Those that a registry has given to [`Records::avro_schemas`].
    pub fn use_ids(&mut self, ids: [u32; 2]) {
        for (part, id) in [&mut self.key, &mut self.value].into_iter().zip(ids) {
            part.start = [&[0][..], &id.to_be_bytes()].concat();
        }
    }

    /// More than a record takes beside its rows.
    pub fn overhead(&self) -> usize {
        self.key.start.len() + self.value.start.len() + 6 * self.origin.server.len() + 1024
    }

    /// The changes with a value that has no form here. No record may be made of those.
    pub fn unfit(&self) -> Vec<RowError> {
        let doubtful: Vec<_> =
            self.columns.iter().zip(self.batch.schema.names()).filter(|(column, _)| column.may_fail).collect();
        let unfit = |change: Change| {
            let rows = || change.old.into_iter().chain(change.new);
            let (name, cause) = doubtful
                .iter()
                .find_map(|(column, name)| Some((name, rows().find_map(|row| column.value(row as usize).err())?)))?;
            let unfit = RowError::new(
                change.key_row(),
                name,
                format!("Debezium's format cannot hold the value, since {cause}"),
            );
            Some(unfit.fix("add the column to the source's `text-columns`"))
        };
        self.batch.iter().filter(|_| !doubtful.is_empty()).filter_map(unfit).collect()
    }

    fn cell(&self, column: usize, row: usize) -> Datum<'a> {
        let converter = &self.columns[column];
        match converter.value(row) {
            Ok(Datum::Null) | Err(_) if !converter.ty.is_optional => converter.ty.zero(),
            value => value.unwrap_or(Datum::Null),
        }
    }

    fn row(&self, row: Option<u32>) -> Datum<'a> {
        row.map_or(Datum::Null, |row| {
            Datum::List((0..self.columns.len()).map(|column| self.cell(column, row as usize)).collect())
        })
    }

    fn key_datum(&self, change: &Change) -> Datum<'a> {
        let table = self.is_shared.then(|| Datum::Text(self.batch.schema.id.to_string().into()));
        Datum::List(
            table
                .into_iter()
                .chain(self.batch.schema.key.iter().map(|&column| self.cell(column, change.key_row())))
                .collect(),
        )
    }

    pub fn key(&self, change: &Change, out: &mut Vec<u8>) {
        self.key.write(self.encoding, &self.key_datum(change), out);
    }

    /// As a header holds it, whatever the encoding.
    pub fn plain_key(&self, change: &Change) -> Vec<u8> {
        let mut out = Vec::new();
        json::value(&self.key.ty, &self.key_datum(change), &mut out);
        out
    }

    /// As `after` holds it in JSON.
    pub fn plain_row(&self, row: Option<u32>, out: &mut Vec<u8>) {
        if let super::Kind::Struct(fields) = &self.value.ty.kind {
            json::value(&fields[1].1, &self.row(row), out);
        }
    }

    pub fn value(&self, change: &Change, out: &mut Vec<u8>) {
        let source = Datum::List(source(&self.origin, change).into_iter().map(|(.., value)| value).collect());
        let op = Datum::Text(char::from(change.op.letter()).to_string().into());
        let times = [self.now / 1000, self.now, self.now * 1000].map(Datum::Integer);
        let fields = [self.row(change.old), self.row(change.new), source, Datum::Null, op].into_iter().chain(times);
        self.value.write(self.encoding, &Datum::List(fields.collect()), out);
    }
}
