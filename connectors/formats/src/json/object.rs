//! Rows as JSON objects.

use pipeline_api::ChangeBatch;
use pipeline_api::json::{ValueWriter, token};

/// Writes chosen columns of a batch's rows.
pub struct ObjectWriter<'a> {
    fields: Vec<FieldWriter<'a>>,
}

struct FieldWriter<'a> {
    /// The field's `"name":`, with a comma before it unless it is the first.
    label: Vec<u8>,
    value: ValueWriter<'a>,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(batch: &'a ChangeBatch, columns: impl Iterator<Item = usize>) -> Self {
        let mut fields = Vec::new();
        for index in columns {
            let column = &batch.schema.columns[index];
            let mut label = if fields.is_empty() { Vec::new() } else { vec![b','] };
            token::label(&column.name, &mut label);
            fields.push(FieldWriter { label, value: ValueWriter::new(&column.ty, batch.rows.column(index)) });
        }
        Self { fields }
    }

    /// Writes the row as an object, or `null` if there is no row.
    pub fn write(&self, row: Option<u32>, out: &mut Vec<u8>) {
        let Some(row) = row else { return token::null(out) };
        out.push(b'{');
        for field in &self.fields {
            out.extend_from_slice(&field.label);
            field.value.write(row as usize, out);
        }
        out.push(b'}');
    }
}
