//! A row as the text that is loaded, which is that of PostgreSQL's COPY.
//!
//! A tab stands between two cells, and a newline after the last. `\N` is NULL. A backslash escapes itself, and stands
//! before the `t`, `n` or `r` of those characters.

use std::borrow::Cow;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, RecordBatch};
use pipeline_api::{ColumnType, RowError, text};

use crate::mapping::MappedColumn;
use crate::target::Generation;

const NULL: &[u8] = b"\\N";

/// The values of a line that has no newline.
pub fn cells(line: &[u8]) -> impl Iterator<Item = Option<Cow<'_, [u8]>>> {
    line.split(|byte| *byte == b'\t').map(|cell| (cell != NULL).then(|| unescape(cell)))
}

fn unescape(cell: &[u8]) -> Cow<'_, [u8]> {
    if !cell.contains(&b'\\') {
        return cell.into();
    }
    let mut value = Vec::with_capacity(cell.len());
    let mut bytes = cell.iter().copied();
    while let Some(byte) = bytes.next() {
        value.push(match byte {
            b'\\' => match bytes.next() {
                Some(b't') => b'\t',
                Some(b'n') => b'\n',
                Some(b'r') => b'\r',
                _ => b'\\',
            },
            _ => byte,
        });
    }
    value.into()
}

pub fn write_text(text: &str, out: &mut Vec<u8>) {
    // A fold has no early exit, so the compiler can vectorise it.
    if !text.bytes().fold(false, |found, byte| found | (byte <= b'\r') | (byte == b'\\')) {
        return out.extend_from_slice(text.as_bytes());
    }
    for byte in text.bytes() {
        match byte {
            b'\\' => out.extend_from_slice(br"\\"),
            b'\t' => out.extend_from_slice(br"\t"),
            b'\n' => out.extend_from_slice(br"\n"),
            b'\r' => out.extend_from_slice(br"\r"),
            _ => out.push(byte),
        }
    }
}

/// Which cells of a line have values. The others are NULL.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    NewRow,
    /// The row is to be found by its values.
    OldRow,
    Key,
}

/// Writes the rows of one batch.
pub struct LineWriter<'a> {
    columns: Vec<ColumnWriter<'a>>,
    /// The cells after the batch's own.
    suffix: Vec<u8>,
}

struct ColumnWriter<'a> {
    column: &'a MappedColumn,
    array: &'a dyn Array,
    is_checked: bool,
}

impl<'a> LineWriter<'a> {
    pub fn new(columns: &'a [MappedColumn], rows: &'a RecordBatch, origin: Option<&str>) -> Self {
        let writer = |(column, array): (&'a MappedColumn, &'a arrow_array::ArrayRef)| ColumnWriter {
            is_checked: column.target.ty.values.takes_all(&column.planned.ty, array),
            array: array.as_ref(),
            column,
        };
        let mut suffix = Vec::new();
        if let Some(origin) = origin {
            suffix.push(b'\t');
            write_text(origin, &mut suffix);
        }
        suffix.push(b'\n');
        Self { columns: columns.iter().zip(rows.columns()).map(writer).collect(), suffix }
    }

    /// After an error, `out` has a part of the line.
    pub fn write(&self, row: usize, part: Part, out: &mut Vec<u8>) -> Result<(), RowError> {
        for (index, writer) in self.columns.iter().enumerate() {
            if index > 0 {
                out.push(b'\t');
            }
            let MappedColumn { planned, target, is_key, .. } = writer.column;
            let is_needed = *is_key || (part != Part::Key && target.generation != Generation::Computed);
            if !is_needed {
                out.extend_from_slice(NULL);
            } else if writer.array.is_null(row) {
                if part == Part::NewRow && !target.is_nullable {
                    return Err(null_error(row, writer.column));
                }
                out.extend_from_slice(NULL);
            } else if writer.is_checked {
                write_value(&planned.ty, writer.array, row, out);
            } else {
                write_text(&checked_text(writer.column, writer.array, row)?, out);
            }
        }
        out.extend_from_slice(&self.suffix);
        Ok(())
    }
}

pub fn checked_text(column: &MappedColumn, array: &dyn Array, row: usize) -> Result<String, RowError> {
    let MappedColumn { planned, target, is_key, .. } = column;
    target.ty.values.convert(planned, *is_key, array, row).map_err(|cause| {
        let cause = format!("the sink's column of type {} cannot hold the value, since {cause}", target.ty.declaration);
        RowError::new(row, &planned.name, cause)
            .fix("give the sink's column a type that can, or convert the value in a transform")
    })
}

pub fn null_error(row: usize, column: &MappedColumn) -> RowError {
    RowError::new(row, &column.planned.name, "the value is NULL, and the sink's column is NOT NULL")
        .fix("let the sink's column be NULL, or give it a value in a transform")
}

/// Writes a value of an array that its column [takes as it is](crate::Values::takes_all).
fn write_value(ty: &ColumnType, array: &dyn Array, row: usize, out: &mut Vec<u8>) {
    let mut integer = |number: i64| out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    match ty {
        ColumnType::Boolean => integer(array.as_boolean().value(row).into()),
        ColumnType::Int16 => integer(array.as_primitive::<Int16Type>().value(row).into()),
        ColumnType::Int32 => integer(array.as_primitive::<Int32Type>().value(row).into()),
        ColumnType::Int64 => integer(array.as_primitive::<Int64Type>().value(row)),
        ColumnType::Float32 => text::float(array.as_primitive::<Float32Type>().value(row), out),
        ColumnType::Float64 => text::float(array.as_primitive::<Float64Type>().value(row), out),
        ColumnType::Decimal { scale, .. } => {
            text::decimal(array.as_primitive::<Decimal128Type>().value(row), *scale, out)
        }
        ColumnType::Text | ColumnType::Json => write_text(array.as_string::<i32>().value(row), out),
        ColumnType::Date => text::date(array.as_primitive::<Date32Type>().value(row), out),
        ColumnType::Time => text::time(array.as_primitive::<Time64MicrosecondType>().value(row), out),
        ColumnType::Timestamp | ColumnType::TimestampTz => {
            text::timestamp(array.as_primitive::<TimestampMicrosecondType>().value(row), false, out);
        }
        _ => write_text(&text::value(ty, array, row), out),
    }
}
