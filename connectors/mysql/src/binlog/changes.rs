//! Collects one table's row events into a batch.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Code, ColumnBuilder, Error, Op, Result, RowsBuilder, text};

use crate::binlog::events::Rows;
use crate::binlog::table_map::{LoggedTable, Storage};
use crate::catalog::table::Table;
use crate::types::bytes::ByteReader;
use crate::types::charset::Charset;
use crate::types::declared::DeclaredType;
use crate::types::decode;

#[derive(Debug, Clone, Copy)]
pub struct ChangeOrigin {
    /// Where the transaction starts, which also serves as its id.
    pub position: u64,
    pub time: i64,
    /// Of its next row event.
    pub sequence: u64,
}

/// How to read one logged column.
struct Field {
    storage: Storage,
    charset: Arc<Charset>,
    declared: Option<DeclaredType>,
    /// `None` for a column that is hidden.
    column: Option<usize>,
}

pub struct ChangeBuffer {
    pub table: Arc<Table>,
    /// The body of the table map that `fields` were made from. Empty if there is none yet.
    pub mapped: Vec<u8>,
    fields: Vec<Field>,
    /// The fields of the key.
    key: Vec<usize>,
    rows: RowsBuilder,
    changes: Vec<Change>,
}

type Image<'a> = Vec<Option<&'a [u8]>>;

impl ChangeBuffer {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            rows: table.builder(),
            table,
            mapped: Vec::new(),
            fields: Vec::new(),
            key: Vec::new(),
            changes: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The layout must be the table's. `charsets` has one for each of its columns.
    pub fn map(&mut self, body: &[u8], layout: LoggedTable, charsets: Vec<Arc<Charset>>) {
        let field = |(logged, charset): (crate::binlog::table_map::LoggedColumn, _)| {
            let column = self.table.position(&logged.name);
            let is_declared = |column: &usize| self.table.attributes[*column].decoded != logged.storage.column_type();
            let declared = column.filter(is_declared).and_then(|column| self.table.declared(column));
            Field { storage: logged.storage, charset, declared, column }
        };
        self.fields = layout.columns.into_iter().zip(charsets).map(field).collect();
        let field_of = |column: &usize| self.fields.iter().position(|field| field.column == Some(*column));
        self.key = self.table.schema.key.iter().filter_map(field_of).collect();
        self.mapped = body.to_vec();
        // With a column that no field fills, or that two do, no row fits.
        if !self.fields.iter().filter_map(|field| field.column).eq(0..self.table.attributes.len())
            || self.table.attributes.is_empty()
        {
            self.fields.clear();
        }
    }

    /// Adds the event's rows but for the first `skip`, and returns how many it has.
    pub fn push(&mut self, event: &Rows, skip: u64, origin: ChangeOrigin) -> Result<u64> {
        let id = self.table.schema.id.clone();
        let damaged = || Error::new(Code::BadReply, format!("a row event of {id} does not fit its table map"));
        if event.columns != self.fields.len() || self.fields.is_empty() {
            return Err(damaged());
        }
        let mut reader = ByteReader(event.images);
        let mut count = 0;
        let mut old = Image::new();
        let mut new = Image::new();
        while !reader.is_empty() {
            for (image, _) in
                [(&mut old, event.has_old), (&mut new, event.has_new)].into_iter().filter(|(_, is_logged)| *is_logged)
            {
                self.split(&mut reader, image).ok_or_else(damaged)?;
            }
            count += 1;
            if count <= skip {
                continue;
            }
            if event.has_old && event.has_new && self.key.iter().all(|&field| old[field] == new[field]) {
                self.add(Op::Update, Some(&old), Some(&new), origin)?;
                continue;
            }
            if event.has_old {
                self.add(Op::Delete, Some(&old), None, origin)?;
            }
            if event.has_new {
                self.add(Op::Insert, None, Some(&new), origin)?;
            }
            if event.has_old && event.has_new {
                self.changes.iter_mut().rev().take(2).for_each(|change| change.moves_key = true);
            }
        }
        Ok(count)
    }

    fn split<'a>(&self, reader: &mut ByteReader<'a>, image: &mut Image<'a>) -> Option<()> {
        let nulls = reader.take(self.fields.len().div_ceil(8))?;
        image.clear();
        for (index, field) in self.fields.iter().enumerate() {
            let is_null = nulls[index / 8] >> (index % 8) & 1 == 1;
            image.push(if is_null { None } else { Some(decode::split(&field.storage, reader)?) });
        }
        Some(())
    }

    fn add(
        &mut self,
        op: Op,
        old: Option<&Image>,
        new: Option<&Image>,
        ChangeOrigin { position, time, sequence }: ChangeOrigin,
    ) -> Result<()> {
        let old = old.map(|image| self.add_row(image)).transpose()?;
        let new = new.map(|image| self.add_row(image)).transpose()?;
        self.changes.push(Change {
            op,
            old,
            new,
            position,
            transaction: position,
            time,
            sequence,
            ..Change::default()
        });
        Ok(())
    }

    fn add_row(&mut self, image: &Image) -> Result<u32> {
        for (field, bytes) in self.fields.iter().zip(image) {
            let Some(column) = field.column else { continue };
            if let Err(cause) = field.push(&mut self.rows.columns[column], *bytes) {
                return Err(Error::new(
                    Code::BadValue,
                    format!("{}, column {}: {cause}", self.describe(image), self.table.schema.columns[column].name),
                ));
            }
        }
        Ok(self.rows.rows() as u32 - 1)
    }

    fn describe(&self, image: &Image) -> String {
        let shown = |(&index, &column): (&usize, &usize)| {
            let ty = &self.table.attributes[column].decoded;
            let mut builder = ColumnBuilder::new(ty);
            let value = self.fields[index].push(&mut builder, image[index]).ok().and_then(|()| builder.finish().ok());
            value.map_or("?".to_owned(), |value| text::value(ty, &value, 0))
        };
        text::describe_row(&self.table.schema, self.key.iter().zip(&self.table.schema.key).map(shown).collect())
    }

    pub fn finish(&mut self) -> Result<ChangeBatch> {
        let changes = Changes::Logged(std::mem::take(&mut self.changes));
        Ok(ChangeBatch { schema: self.table.schema.clone(), rows: self.table.finish(&mut self.rows)?, changes })
    }
}

impl Field {
    #[inline]
    fn push(&self, column: &mut ColumnBuilder, bytes: Option<&[u8]>) -> crate::types::result::Outcome {
        match bytes {
            Some(bytes) => {
                column.push(|out| decode::push_logged(out, &self.storage, &self.charset, self.declared, bytes))
            }
            None => {
                column.push_null();
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::{Column, TableId, TableSchema};

    use super::*;
    use crate::binlog::events::{Parsed, parse_body};
    use crate::binlog::table_map as layout;
    use crate::catalog::table::Attribute;

    /// A table map's body and an update's, as MySQL 8.4 wrote them for a table with one column of each storage.
    const EVENTS: &str = include_str!("../../events.hex");

    /// The last row as text, or `None` for an error.
    fn decode(map: &[u8], rows: &[u8]) -> Option<Vec<String>> {
        let (Parsed::TableMap { body, .. }, Parsed::Rows(rows)) =
            (parse_body(19, map, 1, 0)?, parse_body(31, rows, 1, 0)?)
        else {
            return None;
        };
        let (id, body) = layout::table_of(body)?;
        let layout = layout::parse(body, false).ok()?;
        let columns: Vec<_> = layout
            .columns
            .iter()
            .map(|column| Column::new(0, &column.name, column.storage.column_type(), true))
            .collect();
        let attribute = |column: &Column| Attribute {
            decoded: column.ty.clone(),
            sql_type: String::new(),
            collation: None,
            logged_type: None,
        };
        let attributes = columns.iter().map(attribute).collect();
        let schema = Arc::new(TableSchema { id, columns, key: layout.key.clone() });
        let mut buffer =
            ChangeBuffer::new(Arc::new(Table { schema, attributes, ..Table::unknown(&TableId::new(["t"])) }));
        let charsets = layout.columns.iter().map(|_| Arc::new(Charset::Utf8)).collect();
        buffer.map(body, layout, charsets);
        buffer.push(&rows, 0, ChangeOrigin { position: 0, time: 0, sequence: 0 }).ok()?;
        let batch = buffer.finish().ok()?;
        let last = batch.rows.num_rows().checked_sub(1)?;
        Some(
            batch
                .schema
                .columns
                .iter()
                .zip(batch.rows.columns())
                .map(|(column, values)| text::value(&column.ty, values, last))
                .collect(),
        )
    }

    fn events() -> Vec<Vec<u8>> {
        EVENTS.lines().map(|line| hex::decode(line).unwrap()).collect()
    }

    #[test]
    fn a_real_update_decodes() {
        let events = events();
        let row = decode(&events[0], &events[1]).unwrap();
        assert_eq!(
            row.join("|"),
            r#"2|-5|2030|1.5|-2.25|-12.50|\x0201|2024-02-29|-700:10:20.25|2024-02-29 01:02:03.000004|2024-02-29 01:02:03.5Z|é|\xcafe0000|hi|{"a","c"}|{"a": [1, 2.5, "x"], "d": 1.50}"#
        );
    }

    #[test]
    fn a_truncated_update_is_an_error() {
        let events = events();
        for length in 0..events[1].len() {
            assert_eq!(decode(&events[0], &events[1][..length]), None, "cut at {length}");
        }
    }

    #[test]
    fn altered_bytes_never_panic() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut events = events();
            for _ in 0..random.usize(1..4) {
                let event = &mut events[random.usize(..2)];
                let index = random.usize(..event.len());
                let byte = random.u8(..);
                event[index] = random.choice([0, 1, 255, byte, byte]).unwrap();
            }
            let kept = if random.u8(..) < 25 { random.usize(..events[0].len()) } else { events[0].len() };
            refused += usize::from(decode(&events[0][..kept], &events[1]).is_none());
        }
        assert!((2000..19_000).contains(&refused), "{refused}");
    }
}
