//! One child's rows, which can be searched by each of its foreign keys.
//!
//! A row is stored under its *id*, which is its key, or a digest of it in a table with no key. Its value has how many such
//! rows there are, its *references*, and its cells. A reference is the number of a foreign key, followed by the row's
//! values for it. Each is also stored as a key, followed by the id.

use pipeline_api::{ColumnType, Result};
use pipeline_state::KeyRange;
use pipeline_state::bytes::{Cursor, digest, put_sized, successor};
use serde::{Deserialize, Serialize};

use super::collation::Weights;
use crate::catalog::{Action, Collation, ForeignKey, Table};
use crate::snapshot::TableReader;
use crate::store::{Space, Store};
use crate::types::cell::{self, Cell, Row};

const ROWS: u8 = 0;
const REFERENCES: u8 = 1;
/// The tag that an index leaves to its build.
pub const JOURNAL: u8 = 2;

/// What the work on an index needs.
pub struct Workspace {
    pub store: Store,
    pub reads: std::sync::Arc<TableReader>,
    weights: Weights,
}

impl Workspace {
    pub fn new(store: Store, reads: std::sync::Arc<TableReader>) -> Self {
        Self { store, reads, weights: Weights::default() }
    }
}

/// The columns of an index. Checkpoints store this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Each name is in lower case, and each type the one that a table map gives.
    pub columns: Vec<(String, ColumnType)>,
    key: Vec<usize>,
    /// The columns of each foreign key.
    foreign_keys: Vec<Vec<(usize, Option<Collation>)>>,
}

impl Layout {
    /// `None` if the table lacks a column of the keys.
    pub fn new(table: &Table, keys: &[ForeignKey]) -> Option<Self> {
        let describe =
            |name: &String| table.position(name).map(|index| (index, table.attributes[index].collation.clone()));
        let types = table.attributes.iter().map(|attribute| attribute.decoded.clone());
        Some(Self {
            columns: table.schema.names().map(str::to_lowercase).zip(types).collect(),
            key: table.schema.key.clone(),
            foreign_keys: keys.iter().map(|key| key.columns.iter().map(describe).collect()).collect::<Option<_>>()?,
        })
    }

    pub fn has_key(&self) -> bool {
        !self.key.is_empty()
    }

    /// The row's values in these columns, if the layout has them.
    pub fn pick(&self, row: &Row, names: &[String]) -> Option<Row> {
        let position = |name: &String| self.columns.iter().position(|(own, _)| own == name);
        names.iter().map(|name| row.get(position(name)?).cloned()).collect()
    }

    /// Whether the rows have exactly the columns of this table.
    pub fn fits(&self, table: &Table) -> bool {
        let is_same = |(index, (name, ty)): (usize, &(String, ColumnType))| {
            table.schema.columns[index].name.to_lowercase() == *name && table.logged_type(index) == *ty
        };
        self.columns.len() == table.attributes.len() && self.columns.iter().enumerate().all(is_same)
    }
}

/// What a change of a parent row does to one child. Checkpoints store those that are being followed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trigger {
    /// The number of the child's foreign key.
    pub key: usize,
    /// The parent's old values, none of which is NULL.
    pub old: Row,
    /// The values that the child's rows get. `None` deletes those rows.
    pub new: Option<Row>,
    /// The search goes on at this id.
    pub from: Vec<u8>,
}

impl Trigger {
    /// `old` and `new` are the referenced values of a parent row, which has no `new` if it is deleted.
    pub fn new(number: usize, key: &ForeignKey, old: Row, new: Option<Row>) -> Option<Self> {
        if new.as_ref() == Some(&old) || old.contains(&None) {
            return None;
        }
        let new = match if new.is_some() { key.on_update? } else { key.on_delete? } {
            Action::Cascade => new,
            Action::SetNull => Some(vec![None; old.len()]),
        };
        Some(Self { key: number, old, new, from: Vec::new() })
    }

    /// Whether the index can tell what the rows become. `keys` are the child's.
    pub fn is_predictable(&self, keys: &[ForeignKey]) -> bool {
        self.new.is_none() || !keys[self.key].feeds_generated_column
    }
}

/// Checkpoints store this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Index {
    pub space: Space,
    pub layout: Layout,
}

/// A stored row, whose cells are read only if they are needed.
struct Entry<'a> {
    count: u64,
    references: Vec<&'a [u8]>,
    cells: Cursor<'a>,
}

impl<'a> Entry<'a> {
    /// An empty value gives a count of zero.
    fn read(value: &'a [u8]) -> Self {
        let mut cursor = Cursor::new(value);
        let count = u64::from_be_bytes(cursor.array());
        let references = (0..u16::from_be_bytes(cursor.array())).map(|_| cursor.sized()).collect();
        Self { count, references, cells: cursor }
    }
}

impl Index {
    /// Takes `old` out and puts `new` in. In a table with a key, doing so twice changes nothing more.
    pub async fn change(&self, work: &mut Workspace, old: Option<&Row>, new: Option<&Row>) -> Result<()> {
        let is_in_place = self.layout.has_key() && old.zip(new).is_some_and(|(old, new)| self.id(old) == self.id(new));
        if let Some(old) = old.filter(|_| !is_in_place) {
            self.remove(&mut work.store, old)?;
        }
        match new {
            Some(new) => self.insert(work, new).await,
            None => Ok(()),
        }
    }

    async fn insert(&self, work: &mut Workspace, row: &Row) -> Result<()> {
        let mut references = Vec::new();
        for (number, columns) in self.layout.foreign_keys.iter().enumerate() {
            let values: Vec<&Cell> = columns.iter().map(|(column, _)| &row[*column]).collect();
            references.extend(self.reference(work, number, &values).await?);
        }

        let id = self.id(row);
        let key = self.space.key(ROWS, &id);
        let entries = &mut work.store.entries;
        let stored = entries.get(&key)?;
        let old = Entry::read(&stored);
        if old.references != references {
            for reference in &old.references {
                entries.remove(&self.space.key(REFERENCES, &[*reference, &id].concat()))?;
            }
            for reference in &references {
                entries.put(&self.space.key(REFERENCES, &[reference.as_slice(), &id].concat()), &[1])?;
            }
        }

        let count = if self.layout.has_key() { 1 } else { old.count + 1 };
        let mut value = count.to_be_bytes().to_vec();
        value.extend_from_slice(&(references.len() as u16).to_be_bytes());
        references.iter().for_each(|reference| put_sized(&mut value, reference));
        cell::write_row(&mut value, row);
        entries.put(&key, &value)
    }

    fn remove(&self, store: &mut Store, row: &Row) -> Result<()> {
        let id = self.id(row);
        let key = self.space.key(ROWS, &id);
        let stored = store.entries.get(&key)?;
        let old = Entry::read(&stored);
        if old.count > 1 {
            return store.entries.put(&key, &[&(old.count - 1).to_be_bytes(), &stored[8..]].concat());
        }
        for reference in &old.references {
            store.entries.remove(&self.space.key(REFERENCES, &[*reference, &id].concat()))?;
        }
        store.entries.remove(&key)
    }

    /// The next row that the trigger changes, and what that row becomes. The caller makes the [change](Self::change).
    pub async fn next_change(&self, work: &mut Workspace, trigger: &mut Trigger) -> Result<Option<(Row, Option<Row>)>> {
        let values: Vec<&Cell> = trigger.old.iter().collect();
        let Some(reference) = self.reference(work, trigger.key, &values).await? else { return Ok(None) };
        let prefix = self.space.key(REFERENCES, &reference);
        loop {
            let range = KeyRange { prefix: &prefix, from: &[&prefix[..], &trigger.from].concat() };
            let Some((found, _)) = work.store.entries.page(range, 1, |_, _| true)?.pop() else { return Ok(None) };
            let id = &found[prefix.len()..];
            let stored = work.store.entries.get(&self.space.key(ROWS, id))?;
            let old = cell::read_row(&mut Entry::read(&stored).cells);

            let new = trigger.new.as_ref().map(|values| self.updated(&old, trigger, values));
            if new.as_ref() != Some(&old) {
                // In a table with no key, more rows may have this id.
                trigger.from = id.to_vec();
                return Ok(Some((old, new)));
            }
            trigger.from = successor(id).to_vec();
        }
    }

    /// InnoDB sets only the columns that have changed in the parent. The others may be spelt otherwise in the child.
    fn updated(&self, row: &Row, trigger: &Trigger, values: &Row) -> Row {
        let mut row = row.clone();
        for (((column, _), old), new) in self.layout.foreign_keys[trigger.key].iter().zip(&trigger.old).zip(values) {
            if new != old {
                row[*column].clone_from(new);
            }
        }
        row
    }

    /// `None` if a value is NULL, since such a row refers to nothing.
    async fn reference(&self, work: &mut Workspace, number: usize, values: &[&Cell]) -> Result<Option<Vec<u8>>> {
        let mut reference = (number as u16).to_be_bytes().to_vec();
        for ((_, collation), value) in self.layout.foreign_keys[number].iter().zip(values) {
            match (value, collation) {
                (None, _) => return Ok(None),
                (Some(text), Some(collation)) => {
                    put_sized(&mut reference, &work.weights.of(text, collation, &work.reads).await?);
                }
                (Some(bytes), None) => put_sized(&mut reference, bytes),
            }
        }
        Ok(Some(reference))
    }

    fn id(&self, row: &Row) -> Vec<u8> {
        let mut id = Vec::new();
        if !self.layout.has_key() {
            cell::write_row(&mut id, row);
            return digest(&id).to_vec();
        }
        for &column in &self.layout.key {
            put_sized(&mut id, row[column].as_deref().unwrap_or_default());
        }
        id
    }
}
