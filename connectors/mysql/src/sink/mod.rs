//! The MySQL and MariaDB sink, as a dialect of [`pipeline_sql`].
//!
//! `dialect` reads the `sink` block and words the SQL, and `connection` sends it, with `values` for what goes to and from
//! the driver. `types` says what each type holds, `catalog` describes the targets, and `ddl` changes them.

mod catalog;
mod connection;
mod ddl;
mod dialect;
mod types;
mod values;

pub use dialect::read_sink;
