//! The Apache Paimon sink, for a filesystem catalog. It writes the files of level 0, and Paimon's own job compacts them.
//!
//! - `config` reads the sink's block, and `connector` answers the engine's questions about it. `inspect` has the checks.
//! - `format` reads and writes Paimon's files, and `folder` finds those of one table.
//! - `evolve` gives a table the planned schema, and `table_options` knows the options that rule our files out.
//! - `sink` is the running sink. It prepares what `commit` makes visible, and `state` is its part of a checkpoint.
//! - `read_back` serves `verify` and `peek`, and `savepoint` a start from one.
//!
//! The `paimon` crate is not used. It does not compact either, and it would turn on serde_json's `arbitrary_precision`
//! for the whole binary, which changes how the stored formats are read.

mod commit;
mod config;
mod connector;
mod evolve;
mod folder;
mod format;
mod help;
mod inspect;
mod parallel;
mod read_back;
mod savepoint;
mod sink;
mod state;
mod table_options;

pub use config::PaimonConfig;
