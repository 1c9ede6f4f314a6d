//! What every sink of current rows needs, whatever its destination. Nothing here does I/O.
//!
//! - `events` tells what each event asks of a table, including the sweep after a re-snapshot: [`SweepState`].
//! - `changes` splits a batch into the rows that it adds and those that it removes: [`new_rows`] and [`removed_rows`].
//! - `reduce` nets the changes that a sink has buffered, so that each key is left with one row at most: [`reduce()`].
//! - `matcher` does the same for rows that are already in files: [`RemovalMatcher`].
//! - `digest` gives a row's key as a number of fixed size, for a sink that does not need the key's values: [`Digester`].
//! - `schema` compares the columns that a destination holds with the planned ones: [`schema_changes`].
//! - `masks` refuses a new mask that would not reach the rows which a table has kept: [`check_masks_reach_kept_rows`].
//! - [`values`] has what the formats with Parquet files share, and `terms` reads their `partition.key`.
//!
//! A sink calls [`schema_changes`] in `start`, and gives each event to [`SweepState::apply`] in `write`. It buffers the
//! new rows and the removals. When the buffer is full, and in `prepare`, it calls [`reduce()`] and writes what is left.

mod changes;
mod digest;
mod events;
mod masks;
mod matcher;
mod reduce;
mod schema;
mod terms;
pub mod values;

pub use changes::{InsertMode, Matching, RemovedRow, identity_columns, new_rows, removed_rows};
pub use digest::{Digest, Digester};
pub use events::{SweepState, TableAction};
pub use masks::{StoredRows, check_masks_reach_kept_rows};
pub use matcher::RemovalMatcher;
pub use reduce::{Reduction, Removal, reduce};
pub use schema::{SchemaChange, StoredColumn, StoredSchema, schema_changes};
pub use terms::parse_terms;
