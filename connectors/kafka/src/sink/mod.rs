//! The Kafka sink.
//!
//! - `config` reads the sink's block, with `format_config` and `record_config` for the form and the place of records.
//! - `connector` answers the engine's questions about that block. It uses `checks` for tables, `screen` for rows and
//!   `inspect` for the cluster. `verify`, `peek`, `sharding` and `flink` add optional abilities.
//! - `writer` is one connection, and explains how a checkpoint is committed.
//! - `repair` makes a topic equal its table again, and `state` is what a checkpoint stores.
//! - `encoder` makes records of changes, and `buffer` keeps them until they are sent.
//! - `sender` puts records into the queue of the `producer`, many at a time with `produce_batch`.
//! - `admin` creates topics, and `destinations` remembers which topic each table has been written to.
//! - `markers` reads the last marker, once `open_transactions` has waited for earlier producers.

mod admin;
mod buffer;
mod checks;
mod config;
mod connector;
mod destinations;
mod encoder;
mod flink;
mod format_config;
mod inspect;
mod markers;
mod open_transactions;
mod peek;
mod produce_batch;
mod producer;
mod record_config;
mod repair;
mod screen;
mod sender;
mod sharding;
mod state;
mod verify;
mod writer;

pub use config::KafkaSinkConfig;
pub(crate) use screen::is_data_topic;
