//! The texts that explain the source's keys.

use pipeline_api::KeyHelp;

pub const SOURCE: KeyHelp = &[
    (
        "uri",
        "The connection string of a replica set, such as `mongodb://db1,db2,db3/?replicaSet=rs0&tls=true`. It may \
         also start with `mongodb+srv://`.",
    ),
    ("username", "The user, if `uri` names none."),
    ("password", "The user's password. Unlike one in `uri`, it needs no percent-encoding."),
    (
        "tables",
        r"The collections, as patterns such as `shop.orders` or `shop.\.*`. An item of the list may instead be a block that declares columns.",
    ),
    (
        "json.mode",
        "The form of Extended JSON in JSON columns: `relaxed` (the default), or `canonical`, which also keeps each \
         number's BSON type.",
    ),
    (
        "scan.startup.mode",
        "`initial` (the default) takes a snapshot and then follows the changes. `latest-offset` takes no snapshot, and \
         `snapshot` ends after it.",
    ),
    (
        "append-only-tables",
        "Patterns of collections of which only the inserts are captured. They need no pre- and post-images.",
    ),
    ("scan.snapshot.rows-per-second", "Slows the snapshot by pauses between its reads. By default there is no limit."),
];

pub const DECLARATION: KeyHelp = &[
    ("name", "The collection, or a pattern for several. The first block that matches a collection counts."),
    (
        "columns",
        "The fields to deliver, with their types, such as `_id STRING, total DECIMAL(12, 2)`. By default they are \
         `_id` and the whole `document`.",
    ),
    (
        "id.type",
        "With `string` or `uuid`, every `_id` must have that BSON type, and is delivered as plain text. The default \
         is `any`.",
    ),
];
