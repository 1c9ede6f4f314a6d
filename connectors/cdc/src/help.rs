//! The texts that explain the keys which every database source has.

use pipeline_api::KeyHelp;

pub const CAPTURE: KeyHelp = &[
    ("tables.exclude", "Patterns of tables to leave out."),
    (
        "append-only-tables",
        "Patterns of tables of which only the inserts are captured. They need no key, and the sinks keep the rows that \
         the source deletes.",
    ),
    (
        "type-mapping",
        "A block that maps the server's types to ours, such as `numeric: DECIMAL(38, 9)`. A value that does not fit \
         fails its row.",
    ),
    (
        "columns.exclude",
        "Patterns of columns that are never read, each a table's id and a column's name, as in `app.users.password`. \
         They need no grant, and stay excluded when they are renamed.",
    ),
    (
        "text-columns",
        "Patterns of columns to deliver as text, such as `public.orders.amount`. Text holds values that a column's \
         usual type cannot.",
    ),
    (
        "metadata.list",
        "Further columns that transforms may read: `op_ts`, `row_kind`, `database_name`, `schema_name` and \
         `table_name`.",
    ),
    (
        "scan.incremental.snapshot.chunk.size",
        "The most rows in one read of a snapshot. Reads of wide rows are smaller. The default is 100000.",
    ),
    (
        "scan.snapshot.rows-per-second",
        "Slows the snapshot by pauses between its reads. A table with no key is one read, so its pause comes \
         afterwards. By default there is no limit.",
    ),
    ("schema-change.enabled", "It can only be `true`. Use `pipeline.schema.change.behavior` to skip schema changes."),
];
