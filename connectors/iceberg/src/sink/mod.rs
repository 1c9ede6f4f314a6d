//! The running sink.
//!
//! - `connection` takes the engine's calls, and bounds the memory of all tables together.
//! - `starter` recovers, creates and alters one table, and `commits` commits a checkpoint to all of them.
//! - `destination` applies the events to one table.
//! - `rebuild` begins and ends that table's rebuilds. `repartition` gives its partition columns a new type.
//! - `writer` writes the files of one of that table's origins, as `data_files`. Where rows are partitioned or sorted,
//!   they pass through `sorter` and `netting`. `found_again` serves a re-snapshot with soft deletes and no key.

mod commits;
mod connection;
mod data_files;
mod destination;
mod found_again;
mod netting;
mod rebuild;
mod repartition;
mod sorter;
mod starter;
mod writer;

pub use connection::IcebergSink;
