//! The rows of one side of a table join, in the order of their join keys.
//!
//! **Invariant.** A row with a [`Identity::PrimaryKey`] is stored exactly if its join key is.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Key, Value, digest, ordered};
use pipeline_state::{Entry, PageEntry, StateMap, StateStore};

use crate::cell;
use crate::operator::TableRow;

/// The rows of each side. The group is the join key, and the key is the row's [id](Side::id).
const ROWS: [StateMap<&[u8], Value>; 2] = [StateMap::new(1), StateMap::new(2)];
/// The join key of each row, by its side and its id.
const JOIN_KEYS: StateMap<&[u8], Value> = StateMap::new(3);

const PAGE_ROWS: usize = 1024;
const PAGE_BYTES: usize = 1 << 20;

/// What tells a row from the others of its table.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Identity {
    /// The join key is the table's primary key.
    JoinKey,
    PrimaryKey,
    /// The table has no key, so equal rows are counted.
    Values,
}

#[derive(Debug, Clone, Copy)]
pub struct Side {
    pub index: usize,
    /// How many cells a join key has.
    pub key_parts: usize,
    pub identity: Identity,
}

/// Where a row is stored.
#[derive(Clone, Copy)]
pub struct RowPlace<'a> {
    pub join_key: &'a [u8],
    pub id: &'a [u8],
}

/// What is stored before a row's columns.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Header {
    /// See [`crate::operator::Context::generation`].
    pub generation: u32,
    pub copies: u32,
    /// How many rows of the other side it matches. Only a side that keeps its unmatched rows counts them.
    pub matches: u32,
    /// It has gone out as a result by itself.
    pub is_padded: bool,
    /// That of its latest change.
    pub time: i64,
}

pub struct StoredRow {
    pub header: Header,
    bytes: Value,
}

/// Some rows of one join key.
#[derive(Default)]
pub struct RowPage {
    pub rows: Vec<(Key, StoredRow)>,
    /// The id of the row that follows them.
    pub next: Option<Key>,
}

impl Header {
    const BYTES: usize = 21;
}

impl StoredRow {
    fn read(bytes: Value) -> Option<Self> {
        let mut cursor = Cursor::new(&bytes);
        let mut number = || u32::from_be_bytes(cursor.array());
        let (generation, copies, matches) = (number(), number(), number());
        let header = Header { generation, copies, matches, is_padded: cursor.byte() != 0, time: cursor.ordered() };
        (!bytes.is_empty()).then_some(Self { header, bytes })
    }

    pub fn columns(&self) -> &[u8] {
        &self.bytes[Header::BYTES..]
    }
}

impl Side {
    /// What tells the row from the others with its join key.
    pub fn id(self, row: &TableRow) -> Key {
        match self.identity {
            Identity::JoinKey => Key::new(),
            Identity::PrimaryKey => Key::from_slice(row.id),
            Identity::Values => Key::from_slice(&digest(row.columns)),
        }
    }

    /// What tells the row from all others of its table. It stays when the join key changes.
    pub fn identifier<'a>(self, place: RowPlace<'a>) -> &'a [u8] {
        if self.identity == Identity::JoinKey { place.join_key } else { place.id }
    }

    pub fn entry(self, place: RowPlace) -> Entry<Value> {
        ROWS[self.index].entry(place.join_key, place.id)
    }

    /// Takes an [`Entry::stored_key`] apart.
    pub fn place_of(self, stored_key: &[u8]) -> RowPlace<'_> {
        let (join_key, id) = cell::split_after(ROWS[self.index].untagged(stored_key), self.key_parts);
        RowPlace { join_key, id }
    }

    /// The join key under which the row with this id is stored, if that does not follow from a change of the row.
    pub fn former_join_key(self, store: &StateStore, id: &[u8]) -> Result<Option<Value>> {
        if self.identity != Identity::PrimaryKey {
            return Ok(None);
        }
        Ok(Some(JOIN_KEYS.entry(&[self.index as u8], id).get(store)?).filter(|key| !key.is_empty()))
    }

    pub fn get(self, store: &StateStore, place: RowPlace) -> Result<Option<StoredRow>> {
        self.entry(place).get(store).map(StoredRow::read)
    }

    /// Stores a row that has not been in this place.
    pub fn insert(self, store: &mut StateStore, place: RowPlace, header: Header, columns: &[u8]) -> Result<()> {
        if self.identity == Identity::PrimaryKey {
            JOIN_KEYS.entry(&[self.index as u8], place.id).put(store, Value::from_slice(place.join_key))?;
        }
        self.replace(store, place, header, columns)
    }

    pub fn replace(self, store: &mut StateStore, place: RowPlace, header: Header, columns: &[u8]) -> Result<()> {
        let mut bytes = Value::with_capacity(Header::BYTES + columns.len());
        for number in [header.generation, header.copies, header.matches] {
            bytes.extend_from_slice(&number.to_be_bytes());
        }
        bytes.push(header.is_padded.into());
        bytes.extend_from_slice(&ordered(header.time));
        bytes.extend_from_slice(columns);
        self.entry(place).put(store, bytes)
    }

    pub fn remove(self, store: &mut StateStore, place: RowPlace) -> Result<()> {
        if self.identity == Identity::PrimaryKey {
            JOIN_KEYS.entry(&[self.index as u8], place.id).remove(store)?;
        }
        self.entry(place).remove(store)
    }

    /// The rows with this join key, from the id `from` on. As in SQL, NULL equals nothing.
    pub fn rows_with(self, store: &StateStore, join_key: &[u8], from: &[u8]) -> Result<RowPage> {
        let mut page = RowPage::default();
        if cell::has_null(join_key) {
            return Ok(page);
        }
        if self.identity == Identity::JoinKey {
            // A lookup passes over the files that lack its key, which a scan cannot.
            page.rows.extend(self.get(store, RowPlace { join_key, id: &[] })?.map(|row| (Key::new(), row)));
            return Ok(page);
        }
        let mut bytes = 0;
        ROWS[self.index].scan(store, join_key, from, |id, stored| {
            if page.rows.len() == PAGE_ROWS || bytes >= PAGE_BYTES {
                page.next = Some(Key::from_slice(id));
                return false;
            }
            bytes += stored.len();
            page.rows.extend(StoredRow::read(Value::from_slice(stored)).map(|row| (Key::from_slice(id), row)));
            true
        })?;
        Ok(page)
    }

    /// Some rows of any join keys, each with its stored key, from the stored key `from` on.
    pub fn page(self, store: &StateStore, from: &[u8]) -> Result<Vec<(Key, StoredRow)>> {
        let read = |PageEntry { entry, value }| Some((Key::from_slice(entry.stored_key()), StoredRow::read(value)?));
        Ok(ROWS[self.index].page(store, from, PAGE_ROWS)?.into_iter().filter_map(read).collect())
    }
}
