//! The fake servers. They are plain data, and know nothing of instances or faults.

mod database;
mod definition;
mod table_store;
mod topic;

use std::collections::BTreeMap;

pub use database::{Database, Operation, Record, Table, Tables};
pub use definition::{Definition, ExtraColumn, ID, KeyType, Row, VERSION};
pub use table_store::{Edit, StagedFile, StoredRow, TableStore};
pub use topic::{Message, Topic, TopicRecord, TopicTransaction};

/// A delivered row, by the ids of its columns. A column that is NULL has no entry.
pub type Cells = BTreeMap<u32, i64>;
