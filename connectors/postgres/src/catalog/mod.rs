//! The tables, as the catalog has them now and as a checkpoint stores them.
//!
//! - `table` is a captured table as of the log's position.
//! - `facts` is what the catalog says of a table now, and `queries` is the SQL that asks.
//! - `discover` finds the tables that the file selects, and describes them.
//! - `bounds` reads which values a partition takes.
//! - `digest` tells cheaply whether any of that may have changed.

mod bounds;
mod digest;
mod discover;
mod exclusions;
mod facts;
mod queries;
mod table;

pub use digest::{catalog_digest, partitions_digest, transactions_digest};
pub use discover::{GENERATED_COLUMNS_VERSION, describe, discover};
pub use exclusions::{ColumnAddress, Exclusions, StoredExclusions};
pub use facts::{CatalogTable, ColumnFacts, Leaf, TableFacts};
pub use table::{Attribute, Excluded, Table, TableColumn};
