//! The PostgreSQL sink, as a dialect of [`pipeline_sql`].
//!
//! `dialect` reads the `sink` block and words the SQL, and `connection` sends it. `types` says what each type holds,
//! `catalog` describes the targets, `ddl` changes them, and `rights` finds the grants that are missing.

mod catalog;
mod connection;
mod ddl;
mod dialect;
mod rights;
mod types;

pub use dialect::read_sink;
