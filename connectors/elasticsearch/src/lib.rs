//! The Elasticsearch and OpenSearch sink: one document for each row, in one index for each table.
//!
//! An index has no transaction. So a commit is first written to a journal, as steps that can each be done twice, and is
//! sent only once its checkpoint is stored.
//!
//! Each module uses only those above it in this list.
//!
//! - `config`: the `sink` block of the file, and `client` its requests.
//! - `document`: a row's id and source. `mapping` is the fields that an index needs for those.
//! - `index`: finds, creates and reads indexes.
//! - `progress`: the sink's own document, which tells how far the journals have been sent.
//! - `step`: what a journal holds, and `state` the sink's part of a checkpoint.
//! - `sender`: carries the steps out.
//! - `writer`: the running sink, which turns events into steps.
//! - `inspect`: the checks that come before a run.
//! - `abilities`: `verify`, `peek`, savepoints and shards.
//! - `connector`: the sink contract, which hands each call to one of the above.
//!
//! A table's *name* is what readers search. It is an index at first, and an alias once that has been rebuilt. Its *write
//! index* is the one that the sink's own alias leads to. That is another index while a rebuild is under way.

mod abilities;
mod client;
mod config;
mod connector;
mod document;
mod index;
mod inspect;
mod mapping;
mod progress;
mod sender;
mod state;
mod step;
mod writer;

pub use config::ElasticsearchConfig;
