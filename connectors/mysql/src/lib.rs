//! The MySQL and MariaDB source: the row-based binlog, and the lock-free snapshot beside it.
//!
//! `mysql_async` carries the connections. Rows are decoded here, because its own decoder is slow and misreads some values.

mod binlog;
mod catalog;
mod client;
mod config;
mod connector;
mod ddl;
mod inspect;
mod position;
mod snapshot;
mod source;
mod state;
mod types;

pub use config::MysqlConfig;
