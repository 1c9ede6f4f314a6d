//! How an Iceberg snapshot differs from its parent.

use std::collections::{BTreeMap, HashSet};

use iceberg::spec::{DataContentType, DataFile, Operation};
use roaring::RoaringTreemap;

/// The positions of rows, by the path of their data file.
pub type Positions = BTreeMap<String, RoaringTreemap>;

pub fn unite(all: &mut Positions, more: &Positions) {
    for (path, rows) in more {
        *all.entry(path.clone()).or_default() |= rows;
    }
}

#[derive(Default)]
pub struct Revision {
    pub added: Vec<AddedFile>,
    /// The entries that go, each by its `ListedFile::id`.
    pub removed: HashSet<String>,
    /// The rows that the added files delete.
    pub deleted: Positions,
}

pub struct AddedFile {
    pub spec_id: i32,
    pub file: DataFile,
    /// Rows that are written again keep the highest sequence number that they had. New rows take the snapshot's.
    pub sequence: Option<i64>,
}

/// Why a snapshot is made.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It brings the changes of this checkpoint.
    Checkpoint(u64),
    /// It changes no row.
    Compaction,
}

impl AddedFile {
    pub fn is_data(&self) -> bool {
        self.file.content_type() == DataContentType::Data
    }
}

impl Revision {
    pub fn add(&mut self, spec_id: i32, file: DataFile) {
        self.added.push(AddedFile { spec_id, file, sequence: None });
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }

    pub fn operation(&self, purpose: Purpose) -> Operation {
        let adds_rows = self.added.iter().any(AddedFile::is_data);
        let removes_rows = !self.removed.is_empty() || !self.added.iter().all(AddedFile::is_data);
        match purpose {
            Purpose::Compaction => Operation::Replace,
            Purpose::Checkpoint(_) if !adds_rows => Operation::Delete,
            Purpose::Checkpoint(_) if removes_rows => Operation::Overwrite,
            Purpose::Checkpoint(_) => Operation::Append,
        }
    }
}
