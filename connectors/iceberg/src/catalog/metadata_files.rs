//! What the catalogs share that write a table's metadata files themselves.

use futures::future::join_all;
use iceberg::io::FileIO;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult, TableMetadataBuilder};
use iceberg::{MetadataLocation, TableCreation};
use pipeline_api::{Code, Result};

use crate::error::OrCode;
use crate::storage::{discard, sync_with_folders};
use crate::table::{Table, properties};

/// A name may hold any character, and two names may differ only in case. So an unusual one gets a hash after it.
pub fn folder_name(name: &str) -> String {
    let is_plain = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '_' | '-');
    if name.chars().all(is_plain) {
        return name.to_owned();
    }
    let plain = name.to_lowercase().replace(|character| !is_plain(character), "_");
    format!("{plain}-{:08x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32)
}

/// Makes a table's first metadata, in a folder that the catalog has chosen.
pub fn first_metadata(location: String, creation: TableCreation) -> Result<TableMetadata> {
    let builder = TableMetadataBuilder::from_table_creation(TableCreation { location: Some(location), ..creation });
    Ok(builder.and_then(TableMetadataBuilder::build).or_code(Code::UnsupportedTable)?.metadata)
}

/// Names the file that follows the one which the table was loaded from.
pub fn next_location(table: &Table, edited: &TableMetadata) -> Result<MetadataLocation> {
    let current = table.metadata_location()?.parse::<MetadataLocation>().or_code(Code::UnsupportedTable)?;
    current.with_next_version().try_with_new_metadata(edited).or_code(Code::UnsupportedTable)
}

/// Writes a metadata file durably. `folders` is how many of the folders above it may have a new entry.
pub async fn write_metadata(
    io: &FileIO,
    metadata: &TableMetadata,
    location: &MetadataLocation,
    folders: usize,
) -> Result<()> {
    metadata.write_to(io, location).await.or_code(Code::Io)?;
    sync_with_folders(&location.to_string(), folders)
}

/// Deletes the metadata files that a commit has pushed out of the table's log, unless the table says to keep them.
pub async fn discard_old_metadata(table: &Table, edited: &TableMetadataBuildResult) {
    if table.property(properties::DELETES_OLD_METADATA) == Some("false") {
        return;
    }
    let mut deletions = Vec::new();
    for expired in &edited.expired_metadata_logs {
        deletions.push(discard(table.io(), &expired.metadata_file));
    }
    join_all(deletions).await;
}
