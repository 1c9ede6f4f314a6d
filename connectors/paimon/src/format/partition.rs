//! The folder of a partition. Readers compute it from the manifest, so it must be exactly Java's.

use pipeline_api::{Code, ColumnType, Error, Result};

use super::binary_row::Cell;
use super::{Schema, damaged};

pub const DEFAULT_PARTITION: &str = "__DEFAULT_PARTITION__";

/// Any other type's folder depends on the reader's time zone or version.
pub fn can_partition(ty: &ColumnType) -> bool {
    ty.is_integer() || matches!(ty, ColumnType::Boolean | ColumnType::Text | ColumnType::Date)
}

/// File systems take 255 bytes, and an escape makes three of one.
pub fn fits_folder_name(column: &str, value: &str) -> bool {
    3 * (column.len() + value.len()) < 255 || escape(column).len() + escape(value).len() < 255
}

#[derive(Clone)]
pub struct PartitionFolders(Vec<(String, ColumnType)>);

impl PartitionFolders {
    pub fn of(schema: &Schema) -> Result<Self> {
        let column = |name: &String| {
            let ty = schema.field(name).and_then(|field| field.ty.column_type()).filter(can_partition);
            let unsupported =
                || Error::new(Code::UnsupportedTable, format!("it cannot be partitioned by the type of {name}"));
            Ok((name.clone(), ty.ok_or_else(unsupported)?))
        };
        schema.partition_keys.iter().map(column).collect::<Result<_>>().map(Self)
    }

    /// The names of the nested folders, given the partition as a manifest has it.
    pub fn names(&self, partition: &[u8]) -> Result<Vec<String>> {
        let name = |(index, (column, ty)): (usize, &(String, ColumnType))| {
            let value = Cell::of(partition, index).and_then(|cell| text(&cell, ty));
            Ok(format!(
                "{}={}",
                escape(column),
                escape(&value.ok_or_else(|| damaged("a partition", "it is too short"))?)
            ))
        };
        self.0.iter().enumerate().map(name).collect()
    }
}

fn text(cell: &Cell, ty: &ColumnType) -> Option<String> {
    let text = match ty {
        _ if cell.is_null => String::new(),
        ColumnType::Text => String::from_utf8_lossy(cell.bytes()?).into_owned(),
        ColumnType::Boolean => (cell.number() != 0).to_string(),
        ColumnType::Int16 => (cell.number() as i16).to_string(),
        // A date's folder has its days since 1970.
        ColumnType::Int32 | ColumnType::Date => (cell.number() as i32).to_string(),
        _ => cell.number().to_string(),
    };
    Some(if text.chars().all(is_java_whitespace) { DEFAULT_PARTITION.to_owned() } else { text })
}

fn is_java_whitespace(character: char) -> bool {
    match character {
        '\u{1c}'..='\u{1f}' => true,
        '\u{85}' | '\u{a0}' | '\u{2007}' | '\u{202f}' => false,
        _ => character.is_whitespace(),
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_ascii_control() || "\"#%'*/:=?\\[]^{}".contains(character) {
            escaped += &format!("%{:02X}", character as u8);
        } else {
            escaped.push(character);
        }
    }
    escaped
}
