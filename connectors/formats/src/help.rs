//! The texts that explain the keys of a declared table.

use pipeline_api::KeyHelp;

pub const DECLARED_TABLE: KeyHelp = &[
    ("name", "The table's id."),
    ("columns", "The columns and their types, such as `id BIGINT, card STRING`."),
    (
        "format",
        "`json`, the default, is a row. `debezium-json` is a change, with or without its `payload` wrapper. \
         `avro-confluent` is a row or a change in Avro.",
    ),
    (
        "primary-keys",
        "With these columns as its key, a row replaces the one with the same key. In `json`, a tombstone then \
         deletes it.",
    ),
    ("topic", "The topic, or a list of topics."),
    (
        "key.fields",
        "The columns that a record's key is made of: the value of one, or a JSON object of several. A record with \
         another key fails. Windows in shards need this.",
    ),
];

/// These come after [`DECLARED_TABLE`], since a file has no Avro and no tombstones.
pub const DECLARED_FILE: KeyHelp = &[
    ("format", "`json`, the default, is a row. `debezium-json` is a change, with or without its `payload` wrapper."),
    ("primary-keys", "With these columns as its key, a row replaces the one with the same key."),
    ("path", "A file with one JSON record on each line."),
];
