//! The texts that explain the source's own keys.

use pipeline_api::KeyHelp;

pub const SOURCE: KeyHelp = &[
    ("port", "The server's port. The default is 5432."),
    (
        "tables",
        "Patterns of the tables to capture, such as `shop.public.\\.*`. Each starts with the name of the one \
         database to connect to.",
    ),
    (
        "slot.name",
        "The replication slot. It is created if it is missing, and an existing one is adopted only if this key names \
         it. The default is the pipeline's name in lower case, with `_` for `-` and `.`.",
    ),
    (
        "debezium.publication.name",
        "The publication. With an existing slot, it must be older than the slot's position. The default is the \
         slot's name.",
    ),
    (
        "scan.startup.mode",
        "`initial`, the default, takes a snapshot and follows the log. `snapshot` ends after the snapshot, and drops \
         its own slot and publication. `latest-offset` follows the log from now, and `committed-offset` from an \
         existing slot's confirmed position.",
    ),
    (
        "table-id.include-database",
        "With `true`, a table's id is `database.schema.table`. By default it is `schema.table`.",
    ),
    ("decoding.plugin.name", "It can only be `pgoutput`."),
];
