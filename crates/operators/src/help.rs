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
    ("partition-keys", "The terms by which an Iceberg table is partitioned, such as `day(placed_at)`."),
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
    ("type", "`tumble`, `hop`, `cumulate`, `session` or `global`."),
    (
        "size",
        "The length of a tumbling or hopping window, or the full length of a cumulating one, such as `10m`, `1w` or `3 months`.",
    ),
    ("offset", "How much later each window starts, such as `6h` for days from 06:00. It may be negative."),
    ("slide", "How far apart hopping windows start. A row may be in up to 10,000 windows."),
    ("step", "How much a cumulating window grows each time."),
    ("gap", "The silence that ends a session."),
    ("ttl", "In a global window, a key that has had no row for this long starts again from nothing."),
    (
        "time",
        "`event`, the default, or `processing`. A global window over a table without a watermark goes by the clock.",
    ),
    ("time-zone", "Windows of whole days follow this zone's calendar. The default is `UTC`."),
    ("group-by", "Columns, or expressions with `AS name`. Their values may take up to 16 KiB together."),
    ("aggregate", "Calls such as `COUNT(*)` or `SUM(amount)`, each with `AS name` and perhaps `FILTER (WHERE ...)`."),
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
    ("left", "The left table. It needs a watermark."),
    ("right", "The right table. It needs a watermark."),
    (
        "key",
        "What must be equal, such as `id = order_id`, or one name that both tables have. Commas separate several. \
         NULL matches nothing.",
    ),
    ("before", "How long before the left row's time the right row's may be, inclusive. The default is `0s`."),
    (
        "after",
        "How long after the left row's time the right row's may be, inclusive. It is required unless `before` is \
         given.",
    ),
    ("type", "`inner`, the default, or `left`, which also gives a left row that has found no match in its interval."),
    ("left-late-table", "The id of a table that takes the left table's late rows."),
    ("right-late-table", "The id of a table that takes the right table's late rows."),
];
