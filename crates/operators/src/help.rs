//! The texts that explain the keys of transforms, watermarks and operators.

use pipeline_api::KeyHelp;

pub const RULE: KeyHelp = &[
    (
        "projection",
        "The columns to deliver, as expressions with `AS name`. `\\*` stands for every column, and \
         `\\* EXCEPT (a, b)` for all but those. An item with a column's name replaces that column.",
    ),
    ("filter", "A condition that a row must meet. It reads the projection's names first, and then the input's."),
    (
        "primary-keys",
        "The columns of the projection that identify a row. They must never be NULL, and must be unique after each \
         row's change, and not only at each commit.",
    ),
    (
        "partition-keys",
        "The terms by which an Iceberg table is partitioned, such as `day(placed_at)`. Paimon takes only columns.",
    ),
    ("description", "A remark for people. It has no effect."),
];

pub const TRANSFORM: KeyHelp = &[
    (
        "source-table",
        "Patterns of the source's tables. A table takes the first transform without a `name` that matches it. One with \
         a `name` may read any table, and unites all that match.",
    ),
    ("name", "With a name, the transform makes a table of that name, and leaves its input as it is."),
    (
        "unnest",
        "An array with `AS name`, in a transform with a `name`. Each element gives a row, with that further column.",
    ),
    ("converter-after-transform", "`SOFT_DELETE` turns a delete into an insert of the old row."),
];

pub const WATERMARK: KeyHelp = &[
    ("source-table", "Patterns of the source's tables, or of those that named transforms make."),
    ("column", "The timestamp column that has each row's event time, after the transform. A NULL there fails the row."),
    ("delay", "How far rows may be out of order. The default is `0s`."),
    (
        "idle-timeout",
        "A partition that has been silent for this long no longer holds the others back. By default it does so for \
         ever.",
    ),
    (
        "advance-when-idle",
        "With `true`, once every partition is idle, event time moves on as fast as the clock, so the last window closes. \
         It needs `idle-timeout`.",
    ),
    (
        "max-ahead",
        "A row that is further ahead of the clock is set aside as late. Without this key, a row over a day ahead \
         counts in its window but moves no watermark.",
    ),
    ("description", "A remark for people. It has no effect."),
];

pub const WINDOW: KeyHelp = &[
    ("name", "The id of the table that the window makes. Its state is kept under this name."),
    ("source-table", "The table that the window reads."),
    ("type", "`tumble`, `hop`, `cumulate`, `session`, `global` or `trailing`."),
    (
        "size",
        "The length of a tumbling, hopping or trailing window, or the full length of a cumulating one, such as `10m`, `1w` or \
         `3 months`.",
    ),
    ("rows", "In place of `size`, how many rows a trailing window has, with its own."),
    ("offset", "How much later each window starts, such as `6h` for days from 06:00. It may be negative."),
    ("slide", "How far apart hopping windows start. A row may be in up to 10,000 windows."),
    ("step", "How much a cumulating window grows each time."),
    ("gap", "The silence that ends a session."),
    (
        "ttl",
        "In a global window, or a trailing one of `rows`, a key that has had no row for this long starts again from nothing.",
    ),
    (
        "time",
        "`event`, the default, or `processing`. A global window over a table without a watermark goes by the clock.",
    ),
    ("time-zone", "Windows of whole days follow this zone's calendar. The default is `UTC`."),
    ("group-by", "Columns, or expressions with `AS name`. Their values may take up to 16 KiB together."),
    (
        "aggregate",
        "Calls such as `COUNT(*)` or `SUM(amount)`, each with `AS name` and perhaps `FILTER (WHERE ...)`. Without it, a window gives its distinct groups.",
    ),
    ("having", "A condition on the result. It reads the names that `group-by` and `aggregate` give."),
    (
        "emit",
        "`on-close` gives a result when its window closes, `on-change` revises it with each row, and `first-match` \
         gives it once, when `having` first holds. The default is `on-close`, or `on-change` for a global window.",
    ),
    (
        "allowed-lateness",
        "For this long after a window closes, a row still corrects its result with an update. It may be `forever`. \
         The default is `0s`.",
    ),
    ("late-table", "The id of a table that takes the late rows. The log counts them either way."),
];

pub const JOIN: KeyHelp = &[
    ("name", "The id of the table that the join makes. Its state is kept under this name."),
    ("left", "The left table. With `orders AS a`, the block's expressions call it `a`."),
    ("right", "The right table, which may have an `AS` too."),
    (
        "key",
        "What must be equal, such as `id = order_id`, or one name that both tables have. Commas separate several. \
         NULL matches nothing.",
    ),
    ("on", "A further condition that two rows with equal keys must meet to match."),
    (
        "before",
        "Makes it an interval join. It says how long before the left row's time the right row's may be, inclusive.",
    ),
    (
        "after",
        "Makes it an interval join. It says how long after the left row's time the right row's may be, inclusive.",
    ),
    (
        "as-of",
        "With `event`, each left row finds the right row as it was at its event time. With `arrival`, it finds it as it is \
         now.",
    ),
    ("ttl", "A table join forgets a row that has not changed for this long. By default it keeps every row."),
    (
        "type",
        "`inner`, the default; `left`, which also gives the left rows that have no match; or, for a table join, `full`, \
         which gives those of both sides.",
    ),
    ("left-late-table", "The id of a table that takes the left table's late rows."),
    ("right-late-table", "The id of a table that takes the right table's late rows."),
];

pub const DEDUPLICATE: KeyHelp = &[
    ("name", "The id of the table that the step makes. Its state is kept under this name."),
    ("source-table", "The table that it reads."),
    (
        "key",
        "Columns, or expressions with `AS name`. Rows with equal values are duplicates, also where those are NULL.",
    ),
    ("keep", "`first`, the default, or `last`. It goes by event time if the table has one, and otherwise by arrival."),
    ("ttl", "A key is forgotten this long after the row that is kept. By default it never is."),
    ("late-table", "The id of a table that takes the late rows. The log counts them either way."),
];

pub const TOP: KeyHelp = &[
    ("name", "The id of the table that the step makes. Its state is kept under this name."),
    ("source-table", "The table that it reads."),
    (
        "group-by",
        "Columns, or expressions with `AS name`. Each group has its own ranks. By default all rows are one group.",
    ),
    ("order-by", "Expressions, each perhaps with `DESC`, and with `NULLS FIRST` or `NULLS LAST`."),
    ("limit", "How many rows each group has at most, from 1 to 10,000."),
    ("late-table", "The id of a table that takes the late rows. The log counts them either way."),
];

pub const PATTERN: KeyHelp = &[
    ("name", "The id of the table that the step makes. Its state is kept under this name."),
    ("source-table", "The table that it reads. It must have only inserts."),
    (
        "group-by",
        "Columns, or expressions with `AS name`. A match has rows of one group. By default all rows are one group.",
    ),
    ("match", "The variables in their order, each perhaps with a quantifier, such as `F{3,} S`."),
    ("define", "A map from variables to their conditions. A variable that has none takes any row."),
    ("measures", "The columns that a match gives beside its groups, as expressions with `AS name`."),
    ("within", "A match's last row must be less than this long after its first. By default there is no limit."),
    (
        "after-match",
        "With `past-last-row`, the default, matches share no row. With `to-next-row`, the next may start at the second row \
         of this one.",
    ),
    ("late-table", "The id of a table that takes the late rows. The log counts them either way."),
];
