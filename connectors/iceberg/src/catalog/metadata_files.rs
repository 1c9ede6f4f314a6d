//! What the catalogs share that write a table's metadata files themselves.

use iceberg::TableCreation;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult, TableMetadataBuilder};
use pipeline_api::{Code, Result};

use crate::error::OrCode;
use crate::storage::discard;
use crate::table::{Table, properties};

/// Makes a table's first metadata, in a folder that the catalog has chosen.
pub fn first_metadata(location: String, creation: TableCreation) -> Result<TableMetadata> {
    let builder = TableMetadataBuilder::from_table_creation(TableCreation { location: Some(location), ..creation });
    Ok(builder.and_then(TableMetadataBuilder::build).or_code(Code::UnsupportedTable)?.metadata)
}

/// Deletes the metadata files that a commit has pushed out of the table's log, unless the table says to keep them.
pub async fn discard_old_metadata(table: &Table, edited: &TableMetadataBuildResult) {
    if table.property(properties::DELETES_OLD_METADATA) == Some("false") {
        return;
    }
    for expired in &edited.expired_metadata_logs {
        discard(table.io(), &expired.metadata_file).await;
    }
}
