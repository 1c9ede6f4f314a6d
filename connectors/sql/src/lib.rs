//! A sink that keeps each table's current rows in a SQL database, exactly once.
//!
//! A connector gives it a [`Dialect`], and gets a whole sink as a [`SqlSinkConfig`].
//!
//! Each module uses only those above it in this list.
//!
//! - `types`: which values a column of the database can hold, and their text.
//! - `target`: a table as the database has it, and the changes that can be made to it.
//! - `dialect`: what each database must tell and do.
//! - `mapping`: which column of a target takes which planned column.
//! - `line`: a row as the text that is loaded.
//! - `statements`: the SQL that moves changes from a stage into a target.
//! - `groups`: the tables that foreign keys tie together.
//! - `records`: the sink's own two tables, with its marker and what it knows of each target.
//! - `config`: the `sink` block of the file.
//! - `inspect`: the checks that come before a run.
//! - `writer`: the running sink.
//! - `abilities`: `verify`, `peek`, rewinds and shards.
//! - `connector`: the sink contract, which hands each call to one of the above.
//!
//! Three words are used throughout. A *target* is a table that readers see. A *stage* is a table of the sink's own, which
//! holds changes that are on their way to one target. To *publish* is to apply a stage to its target.

mod abilities;
mod config;
mod connector;
mod dialect;
mod groups;
mod inspect;
mod line;
mod mapping;
mod records;
mod statements;
mod target;
mod types;
mod writer;

pub use config::SqlSinkConfig;
pub use dialect::{Connection, Dialect, Failure, KeyShare, Outcome, Right, Row, StageLife};
pub use line::cells;
pub use mapping::ROW_ID_COLUMN;
pub use target::{
    Alteration, ForeignKey, Generation, NewColumn, NewKey, NewTable, TableName, Target, TargetColumn, UniqueKey,
};
pub use types::{Calendar, SqlType, Values};
