//! The texts that explain the source's own keys.

use pipeline_api::KeyHelp;

pub const SOURCE: KeyHelp = &[
    ("port", "The server's port. The default is 3306."),
    ("tables", "Patterns of the tables to capture, such as `shop.\\.*`."),
    (
        "server-id",
        "The id, or a range of ids, under which the pipeline reads the binlog. Each shard takes the next of a range, \
         or a random one past its end. The default is random.",
    ),
    (
        "treat-tinyint1-as-boolean.enabled",
        "With `true`, the default, a `TINYINT(1)` is a boolean until it holds a value other than 0 or 1. From then on it is an integer.",
    ),
    (
        "scan.cascades.enabled",
        "With `true`, the default, the rows that a foreign key's `CASCADE` or `SET NULL` changes reach the sinks. \
         With `false`, they stay there as they were.",
    ),
    (
        "scan.startup.mode",
        "`initial`, the default, takes a snapshot and follows the log, and `snapshot` ends after the snapshot. \
         `latest-offset`, `earliest-offset`, `timestamp` and `specific-offset` take no snapshot, and say where in \
         the binlog to start.",
    ),
    (
        "scan.startup.timestamp-millis",
        "For `timestamp`: the time to start at, in milliseconds since 1970. It is found by reading from the oldest \
         binlog.",
    ),
    ("scan.startup.specific-offset.gtid-set", "For `specific-offset`: the GTID set to start after."),
    ("scan.startup.specific-offset.file", "For `specific-offset` without GTIDs: the binlog file to start in."),
    ("scan.startup.specific-offset.pos", "The position in the binlog file. It must lie between two transactions."),
];
