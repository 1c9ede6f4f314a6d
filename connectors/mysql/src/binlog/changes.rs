//! Decodes one table's row events into a batch of changes.

use std::sync::Arc;

use pipeline_api::{
    Change, ChangeBatch, Changes, Code, ColumnBuilder, ColumnType, Error, Op, Result, RowsBuilder, text,
};

use super::events::{Operation, Rows};
use super::image::{Image, Images};
use super::table_map::LoggedTable;
use crate::catalog::Table;
use crate::types::bytes::ByteReader;
use crate::types::cell::{self, Row};
use crate::types::{Charset, DeclaredType, DecodeResult, Storage, decode, mapping};

/// Where in the log a change comes from.
#[derive(Debug, Clone, Copy, Default)]
pub struct ChangeOrigin {
    /// The ordinal at which its transaction starts, which also serves as the transaction's id.
    pub position: u64,
    /// The time of the commit, in microseconds since 1970.
    pub time: i64,
    /// A number that rises with each row event of this run.
    pub sequence: u64,
}

/// How much of a row event has been taken.
pub struct Pushed {
    pub rows: u64,
    pub bytes: usize,
    /// The next row has a number other than 0 or 1 in this boolean column.
    pub not_boolean: Option<usize>,
}

/// The changes of one table that have not been emitted yet.
pub struct ChangeBuffer {
    pub table: Arc<Table>,
    /// The columns of the table map that `fields` were made from. This is empty until there has been one.
    mapped_columns: Vec<u8>,
    /// This is empty if no row can be decoded with the table map.
    fields: Vec<Field>,
    storages: Vec<Storage>,
    /// The indexes of the fields that are declared booleans.
    booleans: Vec<usize>,
    /// The indexes of the key's fields.
    key: Vec<usize>,
    rows: RowsBuilder,
    changes: Vec<Change>,
}

impl ChangeBuffer {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            rows: table.rows_builder(),
            table,
            mapped_columns: Vec::new(),
            fields: Vec::new(),
            storages: Vec::new(),
            booleans: Vec::new(),
            key: Vec::new(),
            changes: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Whether the buffer is ready for the rows of a table map with these columns.
    pub fn has_table_map(&self, columns: &[u8]) -> bool {
        self.mapped_columns == columns
    }

    /// Makes the buffer ready for the rows of a table map, which must fit the buffer's table. `logged` is what `columns`
    /// parse to, and `charsets` has an entry for each of them.
    pub fn set_table_map(&mut self, columns: &[u8], logged: LoggedTable, charsets: Vec<Arc<Charset>>) {
        let table = &self.table;
        self.mapped_columns = columns.to_vec();

        self.fields.clear();
        for (logged_column, charset) in logged.columns.into_iter().zip(charsets) {
            let storage = logged_column.storage;
            let column = table.position(&logged_column.name);
            let declared = match column {
                Some(column) if table.attributes[column].decoded != mapping::of_storage(&storage) => {
                    table.declared(column)
                }
                _ => None,
            };
            self.fields.push(Field { storage, charset, declared, column });
        }

        self.storages = self.fields.iter().map(|field| field.storage.clone()).collect();
        let is_boolean = |index: &usize| self.fields[*index].declared == Some(DeclaredType::Boolean);
        self.booleans = (0..self.fields.len()).filter(is_boolean).collect();

        let field_of = |column: &usize| self.fields.iter().position(|field| field.column == Some(*column));
        self.key = table.schema.key.iter().filter_map(field_of).collect();

        // With a column that no field fills, or that two do, no row fits.
        let fills_each_column = self.fields.iter().filter_map(|field| field.column).eq(0..table.attributes.len());
        if !fills_each_column || table.attributes.is_empty() {
            self.fields.clear();
        }
    }

    /// Adds the event's rows but for the first `skip`.
    pub fn push(&mut self, event: &Rows, skip: u64, origin: ChangeOrigin) -> Result<Pushed> {
        if event.columns != self.fields.len() || self.fields.is_empty() {
            return Err(self.damaged_event());
        }

        let mut reader = ByteReader::new(event.images);
        let mut pushed = Pushed { rows: 0, bytes: 0, not_boolean: None };
        let mut images = Images::default();
        while !reader.is_empty() {
            images.read(&mut reader, event.operation, &self.storages).ok_or_else(|| self.damaged_event())?;
            if pushed.rows >= skip {
                pushed.not_boolean = self.find_not_boolean(&images);
                if pushed.not_boolean.is_some() {
                    break;
                }
                self.add_changes(event.operation, &images.old, &images.new, origin)?;
            }
            pushed.rows += 1;
            pushed.bytes = event.images.len() - reader.rest().len();
        }
        Ok(pushed)
    }

    #[inline]
    fn find_not_boolean(&self, images: &Images) -> Option<usize> {
        let is_other_number = |image: &Image, field: usize| matches!(image.get(field), Some(Some([2..=u8::MAX])));
        let field = self
            .booleans
            .iter()
            .find(|&&field| is_other_number(&images.old, field) || is_other_number(&images.new, field))?;
        self.fields[*field].column
    }

    /// Adds the update or the delete of a row that the log does not show. If a boolean column has another number than 0
    /// or 1, this adds nothing and returns that column.
    pub fn push_cells(&mut self, old: &Row, new: Option<&Row>, origin: ChangeOrigin) -> Result<Option<usize>> {
        let is_other_number = |column: &usize| {
            let mut cells = [Some(old), new].into_iter().flatten().filter_map(|row| row[*column].as_deref());
            self.table.attributes[*column].decoded == ColumnType::Boolean
                && cells.any(|cell| !matches!(cell::to_integer(cell), 0 | 1))
        };
        if let Some(column) = (0..old.len()).find(is_other_number) {
            return Ok(Some(column));
        }

        let ChangeOrigin { position, time, sequence } = origin;
        let change = |op, old, new| Change {
            op,
            old,
            new,
            position,
            transaction: position,
            time,
            sequence,
            ..Change::default()
        };
        let moves_key = new.is_some_and(|new| self.table.schema.key.iter().any(|&column| old[column] != new[column]));
        let old = Some(self.add_cells(old)?);
        let new = new.map(|new| self.add_cells(new)).transpose()?;
        if moves_key {
            self.changes.push(Change { moves_key, ..change(Op::Delete, old, None) });
            self.changes.push(Change { moves_key, ..change(Op::Insert, None, new) });
        } else {
            self.changes.push(change(if new.is_some() { Op::Update } else { Op::Delete }, old, new));
        }
        Ok(None)
    }

    /// Returns the index of the row in the batch.
    fn add_cells(&mut self, row: &Row) -> Result<u32> {
        for (index, (column, value)) in self.rows.columns.iter_mut().zip(row).enumerate() {
            let Some(value) = value else {
                column.push_null();
                continue;
            };
            let declared = if self.table.declared.is_empty() { None } else { self.table.declared(index) };
            column.push(|out| cell::push(out, declared, value)).map_err(|cause| {
                let schema = &self.table.schema;
                let message = format!(
                    "a row of {} that a cascade changes, column {}: {cause}",
                    schema.id, schema.columns[index].name
                );
                Error::new(Code::BadValue, message).of_row(&schema.id)
            })?;
        }
        Ok(self.rows.rows() as u32 - 1)
    }

    /// Takes the buffered changes, and leaves the buffer empty.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        let changes = Changes::Logged(std::mem::take(&mut self.changes));
        let rows = self.table.finish_rows(&mut self.rows)?;
        Ok(ChangeBatch { schema: self.table.schema.clone(), rows, changes })
    }

    /// Adds the changes of one logged row. An update that changes the key becomes a delete and an insert.
    fn add_changes(&mut self, operation: Operation, old: &Image, new: &Image, origin: ChangeOrigin) -> Result<()> {
        let ChangeOrigin { position, time, sequence } = origin;
        let change = |op| Change { op, position, transaction: position, time, sequence, ..Change::default() };
        match operation {
            Operation::Insert => self.add(change(Op::Insert), None, Some(new)),
            Operation::Delete => self.add(change(Op::Delete), Some(old), None),
            Operation::Update if self.key.iter().all(|&field| old[field] == new[field]) => {
                self.add(change(Op::Update), Some(old), Some(new))
            }
            Operation::Update => {
                self.add(Change { moves_key: true, ..change(Op::Delete) }, Some(old), None)?;
                self.add(Change { moves_key: true, ..change(Op::Insert) }, None, Some(new))
            }
        }
    }

    #[inline]
    fn add(&mut self, mut change: Change, old: Option<&Image>, new: Option<&Image>) -> Result<()> {
        change.old = old.map(|image| self.add_row(image)).transpose()?;
        change.new = new.map(|image| self.add_row(image)).transpose()?;
        self.changes.push(change);
        Ok(())
    }

    /// Decodes an image, and returns the index of its row in the batch.
    fn add_row(&mut self, image: &Image) -> Result<u32> {
        for (field, bytes) in self.fields.iter().zip(image) {
            let Some(column) = field.column else { continue };
            if let Err(cause) = field.push(&mut self.rows.columns[column], *bytes) {
                return Err(self.bad_value(image, column, cause));
            }
        }
        Ok(self.rows.rows() as u32 - 1)
    }

    #[cold]
    fn damaged_event(&self) -> Error {
        Error::new(Code::BadReply, format!("a row event of {} does not fit its table map", self.table.schema.id))
    }

    #[cold]
    fn bad_value(&self, image: &Image, column: usize, cause: &str) -> Error {
        let schema = &self.table.schema;
        let mut key = Vec::new();
        for (&field, attribute) in self.key.iter().zip(self.table.key_attributes()) {
            let mut builder = ColumnBuilder::new(&attribute.decoded);
            let array = self.fields[field].push(&mut builder, image[field]).ok().and_then(|()| builder.finish().ok());
            key.push(match array {
                Some(array) => text::value(&attribute.decoded, &array, 0),
                None => "?".to_owned(),
            });
        }
        let message = format!("{}, column {}: {cause}", text::describe_row(schema, key), schema.columns[column].name);
        Error::new(Code::BadValue, message).of_row(&schema.id)
    }
}

/// How to decode one column of a table map.
struct Field {
    storage: Storage,
    charset: Arc<Charset>,
    /// This is set only if it changes the type that the value is decoded to.
    declared: Option<DeclaredType>,
    /// The index of the table's column that the field fills. A hidden column has none.
    column: Option<usize>,
}

impl Field {
    #[inline]
    fn push(&self, column: &mut ColumnBuilder, bytes: Option<&[u8]>) -> DecodeResult {
        let Some(bytes) = bytes else {
            column.push_null();
            return Ok(());
        };
        column.push(|out| decode::push_logged(out, &self.storage, &self.charset, self.declared, bytes))
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::{Column, TableId, TableSchema};

    use super::*;
    use crate::binlog::event_type::{TABLE_MAP, UPDATE_ROWS};
    use crate::binlog::events::{Parsed, parse_body};
    use crate::binlog::table_map;
    use crate::catalog::Attribute;
    use crate::client::Product;

    /// A table map's body and an update's, as MySQL 8.4 wrote them for a table with one column of each storage.
    const EVENTS: &str = include_str!("../../events.hex");

    /// The last row as text, or `None` for an error.
    fn decode(map: &[u8], rows: &[u8]) -> Option<Vec<String>> {
        let Parsed::TableMap { body, .. } = parse_body(TABLE_MAP, map, 1, 0)? else { return None };
        let Parsed::Rows(rows) = parse_body(UPDATE_ROWS, rows, 1, 0)? else { return None };
        let parts = table_map::split(body)?;
        let logged = table_map::parse(parts.columns, Product::Mysql).ok()?;

        let mut buffer = ChangeBuffer::new(Arc::new(table_of(parts.id, &logged)));
        let charsets = logged.columns.iter().map(|_| Arc::new(Charset::Utf8)).collect();
        buffer.set_table_map(parts.columns, logged, charsets);
        buffer.push(&rows, 0, ChangeOrigin { position: 0, time: 0, sequence: 0 }).ok()?;

        let batch = buffer.finish().ok()?;
        let last = batch.rows.num_rows().checked_sub(1)?;
        let columns = batch.schema.columns.iter().zip(batch.rows.columns());
        Some(columns.map(|(column, values)| text::value(&column.ty, values, last)).collect())
    }

    fn table_of(id: TableId, logged: &LoggedTable) -> Table {
        let mut table = Table::unknown(&id);
        let mut columns = Vec::new();
        for column in &logged.columns {
            let decoded = mapping::of_storage(&column.storage);
            columns.push(Column::new(0, &column.name, decoded.clone(), true));
            table.attributes.push(Attribute {
                changed_type: None,
                changed_declaration: None,
                decoded,
                sql_type: String::new(),
                collation: None,
                changed_logical_type: None,
            });
        }
        table.schema = Arc::new(TableSchema { id, columns, key: logged.key.clone() });
        table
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
