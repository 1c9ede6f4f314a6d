//! Cuts the rows of a row event into the bytes of their fields.

use super::events::{Operation, Rows};
use crate::types::bytes::ByteReader;
use crate::types::{Storage, json_diff};

/// In a partial update, this bit says that a row has differences in place of some JSON documents.
const HAS_PARTIAL_JSON: usize = 1;
/// A JSON document follows its length, which takes this many bytes.
const JSON_PREFIX_BYTES: usize = 4;

/// One version of a row, with the bytes of each field. `None` is NULL.
pub type Image<'a> = Vec<Option<&'a [u8]>>;

/// The versions of one logged row. Their memory is used again for each row.
#[derive(Default)]
pub struct Images<'a> {
    pub old: Image<'a>,
    pub new: Image<'a>,
}

impl<'a> Images<'a> {
    /// Reads the versions that the operation has. `None` means that the row does not fit the storages.
    #[inline]
    pub fn read(&mut self, reader: &mut ByteReader<'a>, operation: Operation, storages: &[Storage]) -> Option<()> {
        if operation != Operation::Insert {
            read_image(reader, storages, &mut self.old)?;
        }
        if operation != Operation::Delete {
            read_image(reader, storages, &mut self.new)?;
        }
        Some(())
    }
}

#[inline]
fn read_image<'a>(reader: &mut ByteReader<'a>, storages: &[Storage], image: &mut Image<'a>) -> Option<()> {
    let nulls = reader.bitmap(storages.len())?;
    image.clear();
    for (index, storage) in storages.iter().enumerate() {
        let value = if nulls.is_set(index) { None } else { Some(storage.take_value(reader)?) };
        image.push(value);
    }
    Some(())
}

/// The rows of a partial update, as a plain update would have them.
pub fn complete_json(rows: &Rows, storages: &[Storage]) -> Option<Vec<u8>> {
    let is_json = |storage: &Storage| matches!(storage, Storage::Json { .. });
    let json_columns = storages.iter().filter(|storage| is_json(storage)).count();

    let mut reader = ByteReader::new(rows.images);
    let mut old = Image::new();
    let mut out = Vec::new();
    while !reader.is_empty() {
        out.extend_from_slice(passed_by(&mut reader, |reader| read_image(reader, storages, &mut old))?);
        let has_differences = reader.packed_number()? & HAS_PARTIAL_JSON != 0;
        let partial = if has_differences { Some(reader.bitmap(json_columns)?) } else { None };
        let nulls = reader.clone().bitmap(storages.len())?;
        out.extend_from_slice(reader.take(storages.len().div_ceil(8))?);

        let mut json_seen = 0;
        for (index, storage) in storages.iter().enumerate() {
            let is_partial = is_json(storage) && partial.as_ref().is_some_and(|bits| bits.is_set(json_seen));
            json_seen += usize::from(is_json(storage));
            if nulls.is_set(index) {
                continue;
            }
            if is_partial {
                let document = json_diff::apply(old[index]?, reader.prefixed_bytes(JSON_PREFIX_BYTES)?)?;
                out.extend_from_slice(&u32::try_from(document.len()).ok()?.to_le_bytes());
                out.extend(document);
            } else {
                out.extend_from_slice(passed_by(&mut reader, |reader| storage.take_value(reader))?);
            }
        }
    }
    Some(out)
}

/// The bytes that `read` takes from the reader.
fn passed_by<'a, T>(
    reader: &mut ByteReader<'a>,
    read: impl FnOnce(&mut ByteReader<'a>) -> Option<T>,
) -> Option<&'a [u8]> {
    let before = reader.rest();
    read(reader)?;
    Some(&before[..before.len() - reader.rest().len()])
}
