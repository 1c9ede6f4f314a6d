//! The options of a table under which the sink's files would be missed or misread.

use pipeline_api::{Code, Error, Result};

use crate::format::Schema;

const UNSEEN: &str = "readers would not see rows until they are compacted";
const OTHER_MERGE: &str = "a key's row would not be its latest change";
const OTHER_BUCKETS: &str = "readers would look for rows in other buckets";
const OTHER_FOLDERS: &str = "readers would look for files in other places";
const OTHER_FILES: &str = "it needs files or metadata that the sink does not write";
const UNREADABLE: &str = "the sink could not read what the compaction job writes";

/// Each option, the values that it may have, and what any other would cause.
const RULES: &[(&str, &[&str], &str)] = &[
    ("type", &["table"], OTHER_FILES),
    ("branch", &["main"], OTHER_FOLDERS),
    ("chain-table.enabled", &["false"], OTHER_FOLDERS),
    ("deletion-vectors.enabled", &["false"], UNSEEN),
    ("scan.mode", &["default", "latest-full", "latest", "full"], UNSEEN),
    ("merge-engine", &["deduplicate"], OTHER_MERGE),
    ("sequence.field", &[], OTHER_MERGE),
    ("sequence.snapshot-ordering", &["false"], OTHER_MERGE),
    ("rowkind.field", &[], OTHER_MERGE),
    ("upsert-key", &[], OTHER_MERGE),
    ("ignore-delete", &["false"], OTHER_MERGE),
    ("deduplicate.ignore-delete", &["false"], OTHER_MERGE),
    ("first-row.ignore-delete", &["false"], OTHER_MERGE),
    ("partial-update.ignore-delete", &["false"], OTHER_MERGE),
    ("pk-clustering-override", &["false"], OTHER_MERGE),
    // With the other two producers, the compaction job writes the changelog.
    ("changelog-producer", &["none", "lookup", "full-compaction"], "streaming readers would see no rows"),
    ("bucket-key", &[], OTHER_BUCKETS),
    ("bucket-function.type", &["default"], OTHER_BUCKETS),
    ("partition.default-name", &[crate::format::DEFAULT_PARTITION], OTHER_FOLDERS),
    ("partition.legacy-name", &["true"], OTHER_FOLDERS),
    ("data-file.path-directory", &[], OTHER_FOLDERS),
    ("data-file.external-paths", &[], OTHER_FOLDERS),
    ("row-tracking.enabled", &["false"], OTHER_FILES),
    ("data-evolution.enabled", &["false"], OTHER_FILES),
    ("blob-field", &[], OTHER_FILES),
    ("blob-descriptor-field", &[], OTHER_FILES),
    ("blob-view-field", &[], OTHER_FILES),
    ("vector-field", &[], OTHER_FILES),
    ("pk-vector.index.columns", &[], OTHER_FILES),
    ("pk-btree.index.columns", &[], OTHER_FILES),
    ("pk-bitmap.index.columns", &[], OTHER_FILES),
    ("pk-full-text.index.columns", &[], OTHER_FILES),
    ("metadata.iceberg.storage", &["disabled"], OTHER_FILES),
    ("metastore.partitioned-table", &["false"], OTHER_FILES),
    ("commit.callbacks", &[""], OTHER_FILES),
    ("manifest.format", &["avro"], UNREADABLE),
    ("manifest.compression", &["zstd", "zstandard", "snappy", "deflate", "null"], UNREADABLE),
    ("file.format", &["parquet"], UNREADABLE),
    ("file.format.per.level", &[], UNREADABLE),
    ("file.compression", &["zstd", "snappy", "lz4", "none", "uncompressed"], UNREADABLE),
];

/// Why a table must not have this option, if it must not.
pub fn harm(name: &str, value: &str) -> Option<&'static str> {
    let (_, allowed, harm) = RULES.iter().find(|(option, ..)| *option == name)?;
    (!allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(value.trim()))).then_some(harm)
}

/// Fails for a table that the sink must not write to.
pub fn check(schema: &Schema) -> Result<()> {
    let refuse = |cause: String, fix: &str| Err(Error::new(Code::UnsupportedTable, cause).with_fix(fix));
    if schema.version < Schema::VERSION {
        return refuse("an old release of Paimon has made it".to_owned(), "drop it, and let the sink create it");
    }
    for (name, value) in &schema.options {
        if let Some(harm) = harm(name, value) {
            let fix = "reset that option with ALTER TABLE; or drop the table, and let the sink create it";
            return refuse(format!("it has the option `{name}` = `{value:.80}`, with which {harm}"), fix);
        }
    }
    match (schema.primary_keys.is_empty(), schema.buckets()) {
        (false, ..=0) => refuse(
            "it has a key and no fixed number of buckets".to_owned(),
            "create it with an option such as `'bucket' = '4'`; or drop it, and let the sink create it",
        ),
        (true, buckets) if buckets != -1 => {
            refuse("it is an append table with buckets".to_owned(), "drop it, and let the sink create it")
        }
        _ => Ok(()),
    }
}
