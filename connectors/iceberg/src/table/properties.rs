//! The names of the table properties that the sink reads or writes. Tables store them, so a name never changes.

/// The table's marker. It is a property because Iceberg snapshots and their summaries expire.
pub const MARKER: &str = "pipeline.marker";
/// The field id of each column id, as JSON. This is what lets a renamed column keep its field.
pub const FIELDS: &str = "pipeline.fields";
/// The table is written with `sink.mode: changelog`.
pub const CHANGELOG: &str = "pipeline.changelog";
/// The table is written with `sink.mode: soft-delete`.
pub const SOFT_DELETE: &str = "pipeline.soft-delete";
/// The sequence number of the last Iceberg snapshot in which the pipeline changed rows, or zero.
pub const LAST_CHANGE: &str = "pipeline.last-change";
/// The checkpoints that rewinds have taken out of the table, as JSON pairs: those after the first, up to the second.
pub const UNDONE: &str = "pipeline.undone";
/// Rows that should go cannot be told from others in another engine's files. A re-snapshot then starts from no rows.
pub const STALE: &str = "pipeline.stale";
/// The table is being rebuilt. This holds the schema that it is to have, as JSON.
pub const REBUILD: &str = "pipeline.rebuild";
/// The id of the column for each field with [unconverted values](super::unconverted), as JSON.
pub const UNCONVERTED: &str = "pipeline.unconverted";
/// When orphan files were last deleted, in milliseconds since 1970.
pub const ORPHANS_DELETED_AT: &str = "pipeline.swept-at";
/// The digest of the rules that hide columns of the table.
pub const MASKS: &str = "pipeline.masks";
/// An Iceberg snapshot with a lower sequence number may show what those rules hide, and gets no hourly tag.
pub const TAGGED_FROM: &str = "pipeline.tagged-from";

// The following are Iceberg's own.
pub const TARGET_FILE_SIZE: &str = "write.target-file-size-bytes";
pub const DATA_FOLDER: &str = "write.data.path";
pub const METADATA_FOLDER: &str = "write.metadata.path";
pub const CODEC: &str = "write.parquet.compression-codec";
pub const DELETES_OLD_METADATA: &str = "write.metadata.delete-after-commit.enabled";
pub const MOST_OLD_METADATA: &str = "write.metadata.previous-versions-max";
pub const MOST_SNAPSHOT_AGE: &str = "history.expire.max-snapshot-age-ms";
pub const LEAST_KEPT_SNAPSHOTS: &str = "history.expire.min-snapshots-to-keep";
pub const GC_ENABLED: &str = "gc.enabled";
/// This asks every writer to encrypt the table's files.
pub const ENCRYPTION_KEY: &str = "encryption.key-id";

/// Holds what [`FIELDS`] had for a schema that is no longer the current one. A rewind needs it.
pub fn former_fields(schema_id: i32) -> String {
    format!("{FIELDS}.{schema_id}")
}

/// During a re-snapshot of the origin with this label, holds the sequence number of the last commit before it began.
pub fn resnapshot_after(label: Option<&str>) -> String {
    const NAME: &str = "pipeline.recopy-after";
    match label {
        Some(label) => format!("{NAME}.{label}"),
        None => NAME.to_owned(),
    }
}
