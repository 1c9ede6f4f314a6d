//! The Hive metastore. Only calls that Hive 2.3, 3 and 4 all have are used.
//!
//! - `config` reads its address.
//! - `tables` has the calls about tables, and `record` the struct in which they travel.
//! - `lock` takes the lock under which a table is changed.
//! - `client` keeps the connections, and makes calls on them.
//! - `thrift` is the encoding. It is small, where a generated client has every call of the metastore.

mod client;
mod config;
mod lock;
mod record;
mod tables;
mod thrift;

pub use config::HiveConfig;
pub use tables::HiveMetastore;
