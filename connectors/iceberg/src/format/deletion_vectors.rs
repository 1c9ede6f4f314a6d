//! Deletion vectors in Puffin files, as format version 3 has them. The Iceberg crate writes none.

use std::ops::Range;

use iceberg::io::FileIO;
use iceberg::metadata_columns::RESERVED_FIELD_ID_POS;
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat};
use pipeline_api::{Code, Error, Result};
use roaring::RoaringTreemap;
use serde_json::{Value, json};

use super::file_factory::FileFactory;
use super::partition::Partition;
use crate::error::OrCode;
use crate::storage::sync_with_folders;

const FILE_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: &[u8] = &[0xD1, 0xD3, 0x39, 0x64];
/// The footer's flags say that it is not compressed.
const FOOTER_FLAGS: &[u8] = &[0; 4];

/// All the deleted rows of one data file.
pub struct DeletionVector<'a> {
    pub data_file: &'a str,
    pub partition: &'a Partition,
    pub rows: RoaringTreemap,
}

/// Reads the vector that lies in these bytes of a file.
pub async fn read(io: &FileIO, path: &str, span: Range<u64>) -> Result<RoaringTreemap> {
    let reader = io.new_input(path).or_code(Code::Io)?.reader().await.or_code(Code::Io)?;
    let blob = reader.read(span).await.or_code(Code::Io)?;
    decode(&blob).ok_or_else(|| Error::new(Code::DestinationDamaged, format!("a deletion vector in {path} is damaged")))
}

/// Writes all the vectors to one file, and returns an entry for each, in their order.
pub async fn write(factory: &FileFactory, vectors: &[DeletionVector<'_>]) -> Result<Vec<DataFile>> {
    let mut bytes = FILE_MAGIC.to_vec();
    let mut spans = Vec::new();
    let mut blobs = Vec::new();
    for vector in vectors {
        let start = bytes.len();
        bytes.extend(encode(&vector.rows)?);
        let span = start..bytes.len();
        blobs.push(describe_blob(vector, &span));
        spans.push(span);
    }

    let footer = json!({"blobs": blobs}).to_string();
    let footer_length = (footer.len() as u32).to_le_bytes();
    bytes.extend([FILE_MAGIC, footer.as_bytes(), &footer_length, FOOTER_FLAGS, FILE_MAGIC].concat());

    let path = factory.new_data_path(None, "puffin");
    let file_bytes = bytes.len() as u64;
    factory.io.new_output(&path).or_code(Code::Io)?.write(bytes.into()).await.or_code(Code::Io)?;
    sync_with_folders(&path, 2)?;

    let mut entries = Vec::new();
    for (vector, span) in vectors.iter().zip(spans) {
        let entry = DataFileBuilder::default()
            .content(DataContentType::PositionDeletes)
            .file_format(DataFileFormat::Puffin)
            .file_path(path.clone())
            .file_size_in_bytes(file_bytes)
            .partition_spec_id(vector.partition.spec_id)
            .partition(vector.partition.values.clone())
            .record_count(vector.rows.len())
            .referenced_data_file(Some(vector.data_file.to_owned()))
            .content_offset(Some(span.start as i64))
            .content_size_in_bytes(Some(span.len() as i64))
            .build();
        entries.push(entry.or_code(Code::Internal)?);
    }
    Ok(entries)
}

/// A vector's entry in the footer.
fn describe_blob(vector: &DeletionVector, span: &Range<usize>) -> Value {
    json!({
        "type": "deletion-vector-v1",
        "fields": [RESERVED_FIELD_ID_POS],
        "snapshot-id": -1,
        "sequence-number": -1,
        "offset": span.start,
        "length": span.len(),
        "properties": {"referenced-data-file": vector.data_file, "cardinality": vector.rows.len().to_string()},
    })
}

/// A blob has a length, then the magic and the bitmap, and then the CRC-32 of those two.
fn encode(rows: &RoaringTreemap) -> Result<Vec<u8>> {
    let mut body = VECTOR_MAGIC.to_vec();
    rows.serialize_into(&mut body).or_code(Code::Internal)?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body, &crc32fast::hash(&body).to_be_bytes()].concat())
}

fn decode(blob: &[u8]) -> Option<RoaringTreemap> {
    let (body, checksum) = blob.get(4..)?.split_last_chunk()?;
    if crc32fast::hash(body) != u32::from_be_bytes(*checksum) {
        return None;
    }
    RoaringTreemap::deserialize_from(body.strip_prefix(VECTOR_MAGIC)?).ok()
}
