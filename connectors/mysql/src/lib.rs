//! The MySQL and MariaDB source: the row-based binlog, and the lock-free snapshot beside it.
//!
//! `mysql_async` carries the connections. Rows are decoded here, because its own decoder is slow and misreads some values.

mod binlog;
mod bytes;
mod capture;
mod catalog;
mod cell;
mod charset;
mod config;
mod connect;
mod connector;
mod ddl;
mod events;
mod evolve;
mod flavor;
mod gtid;
mod history;
mod inspect;
mod json;
mod layout;
mod literal;
mod locks;
mod open;
mod position;
mod reads;
mod replica;
mod rows;
mod sample;
mod source;
mod statements;
mod table;
mod tokens;
mod visibility;

pub use config::MysqlConfig;
