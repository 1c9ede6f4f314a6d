//! The MySQL and MariaDB source and sink. The source is the row-based binlog, and the lock-free snapshot beside it.
//!
//! `mysql_async` carries the connections. Rows are decoded here, because its own decoder is slow and misreads some values.
//!
//! Each module uses only those above it in this list.
//!
//! - `position`: positions in the binlog, by offset and by GTID.
//! - `client`: sessions, and helpers for SQL.
//! - `types`: MySQL's types, and the decoders of their values.
//! - `config`: the `source` block of the file.
//! - `ddl`: what a logged statement does to tables.
//! - `catalog`: the tables, as the catalog has them now and as a checkpoint stores them.
//! - `store`: the source's own keyed state.
//! - `binlog`: the replication stream and its events.
//! - `snapshot`: reads from the tables themselves.
//! - `cascade`: the rows that foreign keys change, and that the binlog lacks.
//! - `state`: the source's part of a checkpoint.
//! - `inspect`: the checks that come before a run.
//! - `source`: the running source.
//! - `connector`: the source contract, which hands each call to one of the above.
//! - `sink`: the sink, which shares only the client and the types with the source.
//!
//! Three words are used throughout. An *ordinal* is a binlog file and an offset in it, as one number that rises. The
//! *head* is the binlog's present end. A *review* compares the captured tables with the catalog, once the log has reached
//! the position at which the catalog was read.

mod binlog;
mod cascade;
mod catalog;
mod client;
mod config;
mod connector;
mod ddl;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod help;
mod inspect;
mod position;
mod sink;
mod snapshot;
mod source;
mod state;
mod store;
mod types;

pub use config::MysqlConfig;
pub use sink::read_sink;
