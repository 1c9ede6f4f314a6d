//! Debezium's envelope, which stands around a change's rows and says where the change comes from.

use pipeline_api::{Change, Op, SourceName, TableId};

use super::schema::{Datum, Field, Schema, Type};

const SNAPSHOT_VALUES: &str = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";
/// A MySQL position has the offset in this many low bits, and the number of the binlog file above them.
const BINLOG_OFFSET_BITS: u32 = 40;

/// What the `source` block of a batch's records is made from.
#[derive(Debug, Clone, Copy)]
pub struct SourceInfo<'a> {
    pub source: &'a SourceName,
    /// The table's id before the routes.
    pub table: &'a TableId,
    /// Debezium's `topic.prefix`.
    pub server: &'a str,
}

/// A field of the `source` block with its value for one change. One list gives both, so that they cannot differ.
struct SourceField<'a> {
    name: &'static str,
    ty: Type,
    is_optional: bool,
    value: Datum<'a>,
}

fn required<'a>(name: &'static str, ty: Type, value: Datum<'a>) -> SourceField<'a> {
    SourceField { name, ty, is_optional: false, value }
}

fn optional<'a>(name: &'static str, ty: Type, value: Datum<'a>) -> SourceField<'a> {
    SourceField { name, ty, is_optional: true, value }
}

fn text(text: &str) -> Datum<'_> {
    Datum::Text(text.into())
}

impl<'a> SourceInfo<'a> {
    fn connector(&self) -> &'static str {
        if self.source.product.is_empty() { "pipeline" } else { self.source.product }
    }

    /// The part of the table's id before its name. That is the schema on PostgreSQL, and the database on MySQL.
    fn namespace(&self) -> &'a str {
        self.table.namespace().last().map_or("", String::as_str)
    }

    fn database(&self) -> &'a str {
        match &self.source.database {
            Some(database) if self.source.product == "postgresql" => database,
            _ => self.namespace(),
        }
    }

    /// The fields whose values the pipeline does not know are null or zero.
    fn fields(&self, change: &Change) -> Vec<SourceField<'a>> {
        let mut fields = vec![
            required("version", Type::String, text(env!("CARGO_PKG_VERSION"))),
            required("connector", Type::String, text(self.connector())),
            required("name", Type::String, text(self.server)),
            required("ts_ms", Type::Int64, Datum::Integer(change.time / 1000)),
            optional("snapshot", Type::String, text(if change.op == Op::Read { "true" } else { "false" })),
            required("db", Type::String, text(self.database())),
            optional("sequence", Type::String, Datum::Null),
            optional("ts_us", Type::Int64, Datum::Integer(change.time)),
            optional("ts_ns", Type::Int64, Datum::Integer(change.time.saturating_mul(1000))),
        ];
        match self.source.product {
            "postgresql" => fields.extend(self.postgres_fields(change)),
            "mysql" => fields.extend(self.mysql_fields(change)),
            _ => fields.push(optional("table", Type::String, text(self.table.name()))),
        }
        fields
    }

    fn postgres_fields(&self, change: &Change) -> [SourceField<'a>; 7] {
        // A change that a repair has found is in no log either.
        let is_logged = change.op != Op::Read && change.position != 0;
        let if_logged = |value| if is_logged { Datum::Integer(value as i64) } else { Datum::Null };
        [
            required("schema", Type::String, text(self.namespace())),
            required("table", Type::String, text(self.table.name())),
            optional("txId", Type::Int64, if_logged(change.transaction)),
            optional("lsn", Type::Int64, if_logged(change.position)),
            optional("xmin", Type::Int64, Datum::Null),
            optional("origin", Type::String, Datum::Null),
            optional("origin_lsn", Type::Int64, Datum::Null),
        ]
    }

    fn mysql_fields(&self, change: &Change) -> [SourceField<'a>; 8] {
        let file = format!("binlog.{:06}", change.position >> BINLOG_OFFSET_BITS);
        let offset = change.position & ((1 << BINLOG_OFFSET_BITS) - 1);
        [
            optional("table", Type::String, text(self.table.name())),
            required("server_id", Type::Int64, Datum::Integer(0)),
            optional("gtid", Type::String, Datum::Null),
            required("file", Type::String, Datum::Text(file.into())),
            required("pos", Type::Int64, Datum::Integer(offset as i64)),
            required("row", Type::Int32, Datum::Integer(0)),
            optional("thread", Type::Int64, Datum::Null),
            optional("query", Type::String, Datum::Null),
        ]
    }

    fn schema(&self) -> Schema {
        let mut fields = Vec::new();
        for SourceField { name, ty, is_optional, .. } in self.fields(&Change::default()) {
            let schema = match name {
                "snapshot" => Schema::logical(ty, "io.debezium.data.Enum").with_parameter("allowed", SNAPSHOT_VALUES),
                _ => Schema::of(ty),
            };
            fields.push(Field::new(name, Schema { is_optional, ..schema }));
        }
        Schema::logical(Type::Struct(fields), format!("io.debezium.connector.{}.Source", self.connector()))
    }
}

/// The envelope's schema. `name` is what its name starts with, and `row` is the schema of `before` and `after`.
pub fn schema(name: &str, row: &Schema, source: &SourceInfo) -> Schema {
    let transaction = Type::Struct(vec![
        Field::new("id", Schema::of(Type::String)),
        Field::new("total_order", Schema::of(Type::Int64)),
        Field::new("data_collection_order", Schema::of(Type::Int64)),
    ]);
    let fields = vec![
        Field::new("before", row.clone()),
        Field::new("after", row.clone()),
        Field::new("source", source.schema()),
        Field::new("transaction", Schema::logical(transaction, "event.block").optional()),
        Field::new("op", Schema::of(Type::String)),
        Field::new("ts_ms", Schema::of(Type::Int64).optional()),
        Field::new("ts_us", Schema::of(Type::Int64).optional()),
        Field::new("ts_ns", Schema::of(Type::Int64).optional()),
    ];
    Schema { version: Some(2), ..Schema::named_struct(format!("{name}.Envelope"), fields) }
}

/// The envelope of one change, with its fields in the order of [`schema`].
pub fn value<'a>(
    change: &Change,
    before: Datum<'a>,
    after: Datum<'a>,
    source: &SourceInfo<'a>,
    now_micros: i64,
) -> Datum<'a> {
    let source = Datum::List(source.fields(change).into_iter().map(|field| field.value).collect());
    let transaction = Datum::Null;
    let op = Datum::Text(char::from(change.op.letter()).to_string().into());
    let millis = Datum::Integer(now_micros / 1000);
    let micros = Datum::Integer(now_micros);
    let nanos = Datum::Integer(now_micros * 1000);
    Datum::List(vec![before, after, source, transaction, op, millis, micros, nanos])
}
