//! The running source: the binlog's side of the capture loop in `pipeline_cdc`.
//!
//! - `open` brings the source up from the checkpoint's state. `history` checks that the binlog is the one that was
//!   read, and `inherit` makes the state of a new shard.
//! - `reader` is what the capture loop drives. It hands each event to `handler`, which finds its table in `table_maps`.
//! - `rows` applies row events, and `xa` keeps those of a transaction that is not decided yet.
//! - `schemas` keeps the captured tables in step with the binlog, and `evolve` says what a table becomes.
//!   `conversions` tells it which new types change values.
//! - `statements` and `renames` apply logged DDL, and `review` compares the tables with the server's catalog.
//! - `capture` fits the position, the table and its rows to the contracts of the capture loop.

mod capture;
mod conversions;
mod evolve;
mod handler;
mod history;
pub mod inherit;
pub mod open;
mod reader;
mod renames;
mod review;
mod rows;
mod schemas;
mod statements;
mod table_maps;
mod xa;
