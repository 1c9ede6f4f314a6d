//! The sink's optional abilities.
//!
//! - `verify` reads a table back, and `peek` reads its newest rows.
//! - `rewind` keeps the Iceberg snapshots of a savepoint, and rolls the tables back to them.
//! - `markers` takes a savepoint's tables as they are now.
//! - `sharding` hands a savepoint's tables to another shard.
//! - `identity` tells whether a stored state is about this catalog.
//! - `savepoint` loads the tables that a savepoint knows, for the others.

mod identity;
mod markers;
mod peek;
mod rewind;
mod savepoint;
mod sharding;
mod verify;
