//! The PostgreSQL source and sink. The source is `pgoutput` from a logical replication slot, and the lock-free snapshot
//! beside it.
//!
//! The snapshot and the log both carry values as the server's text. One decoder reads them, so the two cannot differ.
//!
//! Each module uses only those above it in this list.
//!
//! - `lsn`: positions in the WAL.
//! - `client`: connections, and helpers for SQL.
//! - `hosting`: which service runs the server, and how a fix is worded for it.
//! - `config`: the `source` block of the file.
//! - `types`: PostgreSQL's types, and the decoder of their text.
//! - `catalog`: the tables, as the catalog has them now and as a checkpoint stores them.
//! - `state`: the source's part of a checkpoint.
//! - `log`: the replication stream and its messages.
//! - `evolve`: schema changes, and when one calls for a re-snapshot.
//! - `snapshot`: reads from the tables themselves.
//! - `toast`: the large values that the log leaves out of an update.
//! - `publication` and `slot`: the two objects that the pipeline makes on the server.
//! - `inspect`: the checks that come before a run.
//! - `source`: the running source.
//! - `connector`: the source contract, which hands each call to one of the above.
//! - `sink`: the sink, which shares only the client and the types with the source.
//!
//! Two words are used throughout. A *leaf* is a relation that stores rows: a partition, or a table that has none. A *mark*
//! is an empty message that we write to the WAL. Once the log has passed it, the log has shown every transaction that was
//! visible when the mark was written.

mod catalog;
mod client;
mod config;
mod connector;
mod evolve;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod help;
mod hosting;
mod inspect;
mod log;
mod lsn;
mod publication;
mod sink;
mod slot;
mod snapshot;
mod source;
mod state;
mod toast;
mod types;

pub use config::PostgresConfig;
pub use sink::read_sink;
