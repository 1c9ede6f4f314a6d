//! The texts that explain the keys of a declared table.

use pipeline_api::KeyHelp;

pub const DECLARED_TABLE: KeyHelp = &[
    ("name", "The table's id."),
    (
        "columns",
        "The columns and their types, such as `id BIGINT, card STRING`. It may be left out where the records or a \
         registry have a schema.",
    ),
    (
        "format",
        "`json`, the default, `csv`, `raw` and `protobuf` are rows. `debezium-json`, `canal-json` and `maxwell-json` \
         are changes. `avro-confluent` is a row, or a change as Debezium writes it.",
    ),
    (
        "primary-keys",
        "With these columns as its key, a row replaces the one with the same key, and a tombstone deletes it.",
    ),
    (
        "origin",
        "Patterns of the tables whose change records are read, such as `public.orders`. Other records are passed over.",
    ),
    (
        "replica-identity",
        "With `full`, the old row of a delete that Debezium has read from PostgreSQL is taken as whole.",
    ),
    ("decimal.handling.mode", "How Debezium has written decimals, if the records have no schema."),
    ("time.precision.mode", "How Debezium has written times and timestamps, if the records have no schema."),
    ("binary.handling.mode", "How Debezium has written bytes. The default is `bytes`, which is base64."),
    ("csv.field-delimiter", "The character between two fields of `csv`. The default is a comma."),
    (
        "csv.null-literal",
        "The text that stands for NULL in `csv`. An empty field is always NULL, unless it is a STRING.",
    ),
    ("topic", "The topic, or a list of topics. It is required unless there is a `topic-pattern`."),
    ("topic-pattern", "A pattern of topics, such as `events-\\.*`. A topic that is created later is read too."),
    (
        "key.fields",
        "The columns that a record's key is made of: the value of one, or a JSON object of several. A record with \
         another key fails. Windows in shards need this.",
    ),
    (
        "key.format",
        "With `raw`, a key that is a number is in binary, as Java's serializers write it. The default is `json`.",
    ),
    ("protobuf.file", "The .proto file with the records' message. Without it, the registry has the schemas."),
    ("protobuf.message", "The name of the message in that file. The default is its first."),
];

/// These come after [`DECLARED_TABLE`], since a file has no registry and no tombstones.
pub const DECLARED_FILE: KeyHelp = &[
    ("columns", "The columns and their types, such as `id BIGINT, card STRING`."),
    (
        "format",
        "`json`, the default, `csv` and `raw` are rows. `debezium-json`, `canal-json` and `maxwell-json` are changes.",
    ),
    ("primary-keys", "With these columns as its key, a row replaces the one with the same key."),
    ("csv.header", "Whether the first line of `csv` names its fields. The default is `true`."),
    ("path", "A file with one record on each line."),
];

/// These come after [`DECLARED_TABLE`], since a stream has no tombstones.
pub const DECLARED_STREAM: KeyHelp = &[
    (
        "columns",
        "The columns and their types, such as `id BIGINT, card STRING`. With `protobuf.file` it may be left out.",
    ),
    ("primary-keys", "With these columns as its key, a row replaces the one with the same key."),
];
