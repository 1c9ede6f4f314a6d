//! The texts that explain the keys of the blocks which this crate reads.

use pipeline_api::KeyHelp;

pub const CONNECTOR: KeyHelp =
    &[("type", "The connector that reads this block."), ("name", "A label for people. It has no effect.")];

pub const SOURCE: KeyHelp = &[
    (
        "name",
        "In a list of sources this is required, and the state knows the source by it. Otherwise it is a label for people.",
    ),
    (
        "table-id.prefix",
        "In a list of sources, what this one's table ids start with. `eu` gives `eu.public.orders`, and `eu_` gives \
         `eu_public.orders`.",
    ),
];

pub const SINK: KeyHelp = &[
    (
        "tables",
        "Patterns of the tables that this sink takes, by their ids after any route. By default it takes every table \
         that no window, join, named transform or other step reads.",
    ),
    (
        "commit.interval",
        "How often this sink commits. The default is `pipeline.checkpoint.interval` if the file sets that. Otherwise it is \
         `10s` for Iceberg and Paimon, and `1s` for a database or a search index. For Kafka and `print` it is `100ms`, or `1s` with \
         state in a bucket.",
    ),
    (
        "include.schema.changes",
        "The only kinds of schema change that this sink applies, such as `[add.column, drop.table]`.",
    ),
    ("exclude.schema.changes", "Kinds of schema change that this sink skips, such as `[truncate.table]`."),
];

pub const ROUTE: KeyHelp = &[
    (
        "source-table",
        "Patterns of the tables, windows or joins that get a new id. They match the whole id, and letter case \
         counts.",
    ),
    ("sink-table", "The new id. `$1` and `$2` stand for the pattern's groups."),
    ("replace-symbol", "Text in `sink-table` that stands for the table's own name, such as `<>`."),
    ("keys-disjoint", "Set this to `true` to promise that the tables which this route merges share no key."),
    ("description", "A remark for people. It has no effect."),
];

pub const PIPELINE: KeyHelp = &[
    (
        "name",
        "The name of the pipeline, and so of its replication slot, its state and its marker topic. Characters other \
         than letters, digits, `.` and `-` become `_`. The default is the file's name without its ending.",
    ),
    (
        "state.dir",
        "Where checkpoints are kept: a local folder, `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or \
         `abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX`. The default is `.pipeline/NAME`, \
         beside the file. Keep it, or a savepoint of it.",
    ),
    ("state.s3.endpoint", "The address of the S3 service for the state and for savepoints, if it is not Amazon's."),
    ("state.s3.region", "The region of the bucket for the state and for savepoints."),
    (
        "state.s3.access-key-id",
        "The access key for the state and for savepoints. Without it, the `AWS_*` variables, the AWS profile \
         and then the machine's role apply.",
    ),
    ("state.s3.secret-access-key", "The secret of the S3 access key."),
    ("state.s3.profile", "The AWS profile for the state and for savepoints, in place of `AWS_PROFILE`."),
    ("state.s3.assume-role.arn", "An AWS role to assume for the state and for savepoints."),
    ("state.s3.assume-role.external-id", "The external id that the role's trust policy asks for."),
    ("state.adls.auth.shared-key.account.name", "The Azure storage account that the shared key is for."),
    (
        "state.adls.auth.shared-key.account.key",
        "That account's shared key. With no login in the file, the `AZURE_*` variables and then the machine's \
         managed identity apply.",
    ),
    ("state.adls.token", "A fixed OAuth token for Azure Storage."),
    ("state.adls.sas-token.", "A shared access signature, after the name or the host of its Azure account."),
    ("state.adls.connection-string.", "An endpoint or a connection string, after the name or the host of its account."),
    ("state.gcs.service.host", "The address of Google Cloud Storage, if it is not the usual one."),
    (
        "state.gcs.oauth2.token",
        "A fixed OAuth token for Google Cloud Storage. Without it, Google's application default credentials apply.",
    ),
    (
        "checkpoint.interval",
        "How often the sinks commit, unless one has its own `commit.interval`. During a snapshot or a long backlog, they \
         commit only about once a second.",
    ),
    (
        "queue.max-size",
        "How much of the state the changes that wait for one slow sink may take, before the source waits too. The default \
         is `1GB`.",
    ),
    (
        "http.listen",
        "A port on loopback, or `ADDRESS:PORT`, for the status page, the metrics and the health check. By default \
         there is none.",
    ),
    (
        "http.stall-timeout",
        "How long there may be work and no progress before the run counts as unhealthy. The default is `1m`, or \
         three checkpoint intervals if that is longer.",
    ),
    (
        "memory",
        "The memory that queues, buffers and window state are sized for. It also limits the size of a row. The \
         default is `512MB`, and the least is `320MB`.",
    ),
    ("parallelism", "How many ranges a snapshot reads at once, each on a connection of its own. The default is 2."),
    (
        "schema.change.behavior",
        "What the sinks do with a schema change: `evolve`, `try_evolve`, `lenient`, `ignore` or `exception`. The \
         default is `evolve`.",
    ),
    (
        "on-table-error",
        "What happens after an error that belongs to one table. The default is `fail`, which stops the run. With `pause`, \
         the other tables go on without it.",
    ),
    (
        "pause.max-size",
        "How much of the state the changes of paused tables may take, where no snapshot could bring them back. The \
         default is `1GB`.",
    ),
    (
        "on-error",
        "What happens to a row that cannot be read, computed or written. The default is `fail`, which stops the run. \
         `dead-letter` sends the row to the `dead-letter-table`.",
    ),
    ("dead-letter-table", "The id of the table that takes failed rows."),
    (
        "local-time-zone",
        "The time zone in which expressions read and show times, such as `Europe/Rome`. The default is the \
         machine's.",
    ),
    (
        "route-mode",
        "With `ALL_MATCH`, the default, a table follows every route that matches it. With `FIRST_MATCH`, it follows \
         only the first.",
    ),
    (
        "execution.runtime-mode",
        "The default is `STREAMING`. With `BATCH`, the run ends once it has caught up, and closes every window.",
    ),
    (
        "acknowledge",
        "The ids of warnings that you have read, such as `[merged-keys]`. They are no longer shown, and `--strict` \
         passes them. `not-captured` also accepts tables that are held back.",
    ),
];
