//! Pieces of SQL that several modules need.

use pipeline_api::TableId;
pub use postgres_protocol::escape::{escape_identifier as identifier, escape_literal as literal};

/// An expression over a row of `pg_attribute`. It gives the text that must follow a literal, for that literal to have the
/// column's type and collation.
pub const CAST: &str =
    "'::' || format_type(atttypid, atttypmod) || COALESCE(' COLLATE ' || NULLIF(attcollation, 0)::regcollation, '')";

/// The quoted name of a table's schema.
pub fn schema_name(id: &TableId) -> String {
    identifier(id.namespace().last().map_or("", String::as_str))
}

/// A table's name in the form `"schema"."table"`.
pub fn table_name(id: &TableId) -> String {
    format!("{}.{}", schema_name(id), identifier(id.name()))
}

/// Joins the items with commas.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// An expression for the end of the server's log, which is `on_primary` unless the server is a standby.
///
/// A standby's commit is visible a moment before it counts as replayed, so what the standby has received counts too.
pub fn log_end(on_primary: &str) -> String {
    let on_standby = "greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())";
    format!("(CASE WHEN pg_is_in_recovery() THEN {on_standby} ELSE {on_primary} END)")
}
