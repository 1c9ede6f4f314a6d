//! What the producer, the consumer and the admin client share.
//!
//! - `cluster` reads from the file how to reach the brokers, with `security` for TLS and SASL, and `jaas` for Java's
//!   login line.
//! - `token` logs in with OAuth or with MSK's IAM.
//! - `create` makes a client from that, and `consumer` wraps the crate's consumer.
//! - `context` collects what librdkafka reports, and gives each failure its code.
//! - `metadata` lists the topics, and `identity` tells a topic from another of the same name.
//! - `task` runs librdkafka's blocking calls off the runtime's threads.

mod cluster;
mod consumer;
mod context;
mod create;
pub mod identity;
mod jaas;
mod metadata;
mod security;
mod task;
mod token;
pub mod topic_reader;

pub use cluster::Cluster;
pub use consumer::QuickConsumer;
pub use context::{Context, REQUEST_TIMEOUT};
pub use create::{LoggedIn, Setting, create};
pub use metadata::{PartitionCounts, list_topics};
pub use task::{blocking, join};
