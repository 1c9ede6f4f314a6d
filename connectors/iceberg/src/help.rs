//! The texts that explain the sink's keys.

use pipeline_api::KeyHelp;

pub const SINK: KeyHelp = &[
    (
        "catalog.properties.warehouse",
        "A local folder, or a location that starts with `s3://`, `gs://` or `abfss://`. For a REST catalog it is \
         optional, and is that catalog's name for a warehouse.",
    ),
    (
        "catalog.properties.type",
        "`rest`, `jdbc`, `hadoop`, `hive` or `glue`. Without it, a local warehouse has a SQLite catalog in its file \
         `catalog.db`.",
    ),
    ("catalog.properties.catalog-impl", "The Java class of one of those catalogs, in place of `type`."),
    (
        "catalog.properties.uri",
        "The address of a REST catalog. For `jdbc`, it is `jdbc:sqlite:FILE` or `jdbc:postgresql://HOST/DATABASE`. \
         For `hive`, it is `thrift://HOST:PORT`, or several with commas between them.",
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
    (
        "catalog.properties.rest.sigv4-enabled",
        "Whether requests to a REST catalog are signed for AWS. The default is `false`.",
    ),
    (
        "catalog.properties.rest.signing-name",
        "The AWS service to sign for, such as `glue` or `s3tables`. The default is `execute-api`.",
    ),
    ("catalog.properties.rest.signing-region", "The region to sign for, if it is not `client.region`."),
    (
        "catalog.properties.rest.access-key-id",
        "The access key that signs for a REST catalog, if it is not the one for S3.",
    ),
    ("catalog.properties.rest.secret-access-key", "The secret of `rest.access-key-id`."),
    ("catalog.properties.rest.session-token", "The session token of `rest.access-key-id`."),
    (
        "catalog.properties.s3.remote-signing-enabled",
        "Whether a REST catalog signs each request to S3. By default it does if it offers to and there are no keys.",
    ),
    ("catalog.properties.glue.endpoint", "The address of Glue, if it is not the region's own."),
    ("catalog.properties.glue.id", "The AWS account whose Glue catalog it is, if that is not the login's."),
    ("catalog.properties.glue.skip-archive", "Whether Glue forgets a table's earlier versions. The default is `true`."),
    (
        "catalog.properties.glue.skip-name-validation",
        "Whether names in Glue may have more than letters, digits and `_`. The default is `false`.",
    ),
    ("catalog.properties.s3.endpoint", "The address of the S3 service, if it is not Amazon's."),
    ("catalog.properties.client.region", "The region of the bucket, and of a catalog on AWS."),
    (
        "catalog.properties.s3.access-key-id",
        "The access key for S3. Without it, a REST catalog is asked for one. Then the `AWS_*` variables, the AWS \
         profile and the machine's role apply.",
    ),
    ("catalog.properties.s3.secret-access-key", "The secret of the S3 access key."),
    ("catalog.properties.s3.session-token", "The session token of a temporary access key."),
    ("catalog.properties.s3.path-style-access", "Buckets are always addressed by path, so `false` only draws a note."),
    ("catalog.properties.s3.sse.type", "How S3 is to encrypt the files. The default is the bucket's own setting."),
    (
        "catalog.properties.s3.sse.key",
        "The KMS key for `kms` and `dsse-kms`, or for `custom` an AES-256 key in Base64.",
    ),
    ("catalog.properties.client.profile", "The AWS profile, in place of `AWS_PROFILE`."),
    ("catalog.properties.client.assume-role.arn", "An AWS role to assume. Its keys are renewed before they expire."),
    ("catalog.properties.client.assume-role.external-id", "The external id that the role's trust policy asks for."),
    (
        "catalog.properties.client.assume-role.session-name",
        "The name of the role's session. The default is `pipeline`.",
    ),
    ("catalog.properties.client.assume-role.region", "The region, if `client.region` is not set."),
    ("catalog.properties.adls.auth.shared-key.account.name", "The Azure storage account that the shared key is for."),
    (
        "catalog.properties.adls.auth.shared-key.account.key",
        "That account's shared key. With no login from the file or a REST catalog, the `AZURE_*` variables and then \
         the machine's managed identity apply.",
    ),
    ("catalog.properties.adls.token", "A fixed OAuth token for Azure Storage."),
    (
        "catalog.properties.adls.sas-token.",
        "A shared access signature, after the name or the host of its Azure account.",
    ),
    (
        "catalog.properties.adls.connection-string.",
        "An endpoint or a connection string, after the name or the host of its Azure account.",
    ),
    ("catalog.properties.gcs.service.host", "The address of Google Cloud Storage, if it is not the usual one."),
    (
        "catalog.properties.gcs.oauth2.token",
        "A fixed OAuth token for Google Cloud Storage. With none from the file or a REST catalog, Google's \
         application default credentials apply.",
    ),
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
