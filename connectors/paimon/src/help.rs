//! The texts that explain the sink's keys.

use pipeline_api::KeyHelp;

pub const SINK: KeyHelp = &[
    ("catalog.properties.warehouse", "The catalog's folder, as a local path or `s3://BUCKET/PREFIX`."),
    ("catalog.properties.metastore", "It can only be `filesystem`."),
    ("catalog.properties.s3.endpoint", "The address of a store that is not AWS's own."),
    ("catalog.properties.s3.region", "The bucket's region. The default is that of the environment or the profile."),
    ("catalog.properties.s3.access-key", "With `s3.secret-key`, the keys to use in place of those of the environment."),
    ("catalog.properties.s3.secret-key", "The secret of that key."),
    (
        "partition.key",
        "The partition columns of some tables, as `shop.orders:region,day;shop.events:day`. In a table with a key, they \
         must be part of it.",
    ),
    (
        "table.properties.bucket",
        "The number of buckets in each partition of a new table with a key. The default is 4. An append table has none.",
    ),
    ("table.properties.", "Options that every table is given, such as `table.properties.snapshot.time-retained: 6h`."),
];
