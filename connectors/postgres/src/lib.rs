//! The PostgreSQL source: `pgoutput` from a logical slot, and the lock-free snapshot beside it.
//!
//! Snapshot and log both carry values as the server's text, and one decoder reads them, so the two cannot differ.

mod capture;
mod catalog;
mod changes;
mod config;
mod connect;
mod decode;
mod encoding;
mod evolve;
mod failover;
mod heartbeat;
mod inherit;
mod inspect;
mod locks;
mod lookahead;
mod lsn;
mod open;
mod pgoutput;
mod publication;
mod reads;
mod replication;
mod retention;
mod sample;
mod slot;
mod source;
mod sql;
mod state;
mod table;
mod toast;
mod trace;
mod types;
mod unlogged;
mod unproven;
mod watch;
mod wire;
mod witness;

pub use config::PostgresConfig;
