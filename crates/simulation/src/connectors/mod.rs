//! The connectors for the fake servers. Each is about the least that keeps its contract.
//!
//! - `source` opens the real capture loop over `log_reader`, `capture` and `reads`.
//! - `topic_sink` decides checkpoints and keeps changes, as the Kafka sink does.
//! - `table_sink` commits table by table and keeps current rows, as the Iceberg sink does.
//! - `identity` lets a run start without a sink that is down.
//! - `bucket` holds the state, as S3 does.
//! - `rows` converts between Arrow's rows and the servers' own.

mod bucket;
mod capture;
mod identity;
mod log_reader;
mod reads;
mod rows;
mod source;
mod table_sink;
mod topic_sink;

pub use bucket::location;
pub use capture::Position;
pub use source::DatabaseSource;
pub use table_sink::TableSinkConfig;
pub use topic_sink::TopicSinkConfig;
