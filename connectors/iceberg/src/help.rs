//! The texts that explain the sink's keys.

use pipeline_api::KeyHelp;

pub const SINK: KeyHelp = &[
    (
        "catalog.properties.warehouse",
        "A local folder or `s3://BUCKET/PREFIX`. For a REST catalog it is optional, and is that catalog's name for a \
         warehouse.",
    ),
    (
        "catalog.properties.type",
        "`rest`, `jdbc` or `hadoop`. Without it, a local warehouse has a SQLite catalog in its file `catalog.db`.",
    ),
    ("catalog.properties.catalog-impl", "The Java class of a REST, JDBC or Hadoop catalog, in place of `type`."),
    (
        "catalog.properties.uri",
        "The address of a REST catalog. For `jdbc`, it is `jdbc:sqlite:FILE` or `jdbc:postgresql://HOST/DATABASE`.",
    ),
    (
        "catalog.properties.name",
        "The name of a SQL catalog, which its readers must use too. The default is `pipeline`.",
    ),
    ("catalog.properties.jdbc.user", "The user of a catalog on PostgreSQL."),
    ("catalog.properties.jdbc.password", "The password of `jdbc.user`."),
    ("catalog.properties.prefix", "The prefix of a REST catalog's paths."),
    ("catalog.properties.header.", "Headers for every request to a REST catalog."),
    ("catalog.properties.token", "A fixed token for a REST catalog."),
    ("catalog.properties.credential", "An OAuth client's `ID:SECRET`, with which tokens are fetched and renewed."),
    ("catalog.properties.scope", "The OAuth scope to request with `credential`."),
    ("catalog.properties.oauth2-server-uri", "The OAuth token endpoint for `credential`, if it is not the catalog's."),
    ("catalog.properties.s3.endpoint", "The address of the S3 service, if it is not Amazon's."),
    ("catalog.properties.client.region", "The bucket's region."),
    (
        "catalog.properties.s3.access-key-id",
        "The access key for S3. Without it, a REST catalog is asked for one. Then the `AWS_*` variables and the \
         machine's role apply.",
    ),
    ("catalog.properties.s3.secret-access-key", "The secret of the S3 access key."),
    ("catalog.properties.s3.session-token", "The session token of a temporary access key."),
    ("catalog.properties.s3.path-style-access", "Buckets are always addressed by path, so `false` only draws a note."),
    (
        "partition.key",
        "Partitions by table, such as `shop.orders:region,day(at);shop.users:bucket[8](id)`. It wins over a \
         transform's `partition-keys`.",
    ),
    ("sort.key", "Sorts the rows of each new file, by table and with the terms of `partition.key`."),
    (
        "sink.mode",
        "`upsert`, the default, keeps each table's current rows. `soft-delete` also keeps deleted ones, and marks \
         them. `changelog` adds a row for every change.",
    ),
    ("sink.compaction.enabled", "Whether the sink compacts its own tables. The default is `true`."),
    ("sink.compaction.commit.interval", "After how many commits compaction looks at a table. The default is 10."),
    (
        "table.properties.format-version",
        "2, the default, deletes rows by position, and 3 by deletion vectors. An existing table is upgraded.",
    ),
    (
        "table.properties.",
        "Properties to set on new and existing tables. `write.target-file-size-bytes` defaults to 256 MiB. \
         `write.parquet.compression-codec` defaults to `zstd`, and may be `snappy`, `gzip` or `uncompressed`.",
    ),
];
