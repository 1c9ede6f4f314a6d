//! Deletion vectors in Puffin files, as format version 3 has them. The Iceberg crate writes none.

use iceberg::metadata_columns::RESERVED_FIELD_ID_POS;
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat};
use pipeline_api::{Error, Result};
use roaring::RoaringTreemap;
use serde_json::json;

use crate::OrFatal;
use crate::files::{self, Home};
use crate::listing::ListedFile;

const FILE_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: &[u8] = &[0xD1, 0xD3, 0x39, 0x64];

/// A length, the magic and the bitmap, and the CRC-32 of those two.
fn encode(rows: &RoaringTreemap) -> Result<Vec<u8>> {
    let mut body = VECTOR_MAGIC.to_vec();
    rows.serialize_into(&mut body).or_fatal()?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body, &crc32fast::hash(&body).to_be_bytes()].concat())
}

fn decode(blob: &[u8]) -> Option<RoaringTreemap> {
    let (body, checksum) = blob.get(4..)?.split_last_chunk()?;
    let bitmap = body.strip_prefix(VECTOR_MAGIC).filter(|_| crc32fast::hash(body) == u32::from_be_bytes(*checksum))?;
    RoaringTreemap::deserialize_from(bitmap).ok()
}

pub async fn read(home: &Home, path: &str, span: std::ops::Range<u64>) -> Result<RoaringTreemap> {
    let blob = home.io.new_input(path).or_fatal()?.reader().await.or_fatal()?.read(span).await.or_fatal()?;
    decode(&blob).ok_or_else(|| Error::fatal(format!("a deletion vector in {path} is damaged")))
}

/// One file for all, and an entry for each with its partition spec.
pub async fn write(home: &Home, vectors: &[(&ListedFile, RoaringTreemap)]) -> Result<Vec<(i32, DataFile)>> {
    let path = home.new_data_path(None, "puffin");
    let mut bytes = FILE_MAGIC.to_vec();
    let mut spans = Vec::new();
    let mut blobs = Vec::new();
    for (file, rows) in vectors {
        let offset = bytes.len();
        let blob = encode(rows)?;
        let properties = json!({"referenced-data-file": file.path, "cardinality": rows.len().to_string()});
        blobs.push(json!({"type": "deletion-vector-v1", "fields": [RESERVED_FIELD_ID_POS], "snapshot-id": -1, "sequence-number": -1,
                          "offset": offset, "length": blob.len(), "properties": properties}));
        spans.push((offset as i64, blob.len() as i64));
        bytes.extend(blob);
    }
    let footer = json!({"blobs": blobs}).to_string();
    bytes.extend([FILE_MAGIC, footer.as_bytes(), &(footer.len() as u32).to_le_bytes(), &[0; 4], FILE_MAGIC].concat());
    let size = bytes.len() as u64;
    home.io.new_output(&path).or_fatal()?.write(bytes.into()).await.or_fatal()?;
    files::sync_with_folders(&path, 2)?;
    let entry = |((file, rows), (offset, length)): (&(&ListedFile, RoaringTreemap), (i64, i64))| {
        let mut entry = DataFileBuilder::default();
        entry
            .content(DataContentType::PositionDeletes)
            .file_format(DataFileFormat::Puffin)
            .file_path(path.clone())
            .file_size_in_bytes(size);
        entry.partition_spec_id(file.partition.spec).partition(file.partition.values.clone()).record_count(rows.len());
        entry
            .referenced_data_file(Some(file.path.clone()))
            .content_offset(Some(offset))
            .content_size_in_bytes(Some(length));
        Ok((file.partition.spec, entry.build().or_fatal()?))
    };
    vectors.iter().zip(spans).map(entry).collect()
}
