//! The MySQL and MariaDB source: the row-based binlog, and the lock-free snapshot beside it.
//!
//! `mysql_async` carries the connections. Rows are decoded here, because its own decoder is slow and misreads some values.

mod binlog;
mod catalog;
mod client;
mod connector;
mod ddl;
mod inspect;
mod position;
mod settings;
mod snapshot;
mod source;
mod types;

pub use settings::MysqlConfig;
