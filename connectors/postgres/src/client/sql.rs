//! Pieces of SQL that several modules need.

pub use postgres_protocol::escape::{escape_identifier as identifier, escape_literal as literal};

use pipeline_api::{Error, Result, TableId};

/// Writes a record to the WAL and returns its position, which lies after every commit that is visible now.
/// `pg_current_wal_lsn()` can trail those, and an idle log would never reach `pg_current_wal_insert_lsn()`.
pub const MARK_LOG: &str = "SELECT pg_logical_emit_message(true, 'pipeline', '')::text";

/// From a row of `pg_attribute`: what follows a literal to give it that column's type and collation.
pub const CAST: &str =
    "'::' || format_type(atttypid, atttypmod) || COALESCE(' COLLATE ' || NULLIF(attcollation, 0)::regcollation, '')";

/// `"schema"."table"`.
pub fn table_name(id: &TableId) -> String {
    format!("{}.{}", identifier(id.namespace().last().map_or("", String::as_str)), identifier(id.name()))
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Which transactions a snapshot sees, from the text of `pg_current_snapshot()`.
pub struct Visibility {
    /// The first id that had not ended. Ids are cut to the 32 bits that the log has.
    end: u32,
    running: Vec<u32>,
}

impl Visibility {
    pub fn parse(text: &str) -> Result<Self> {
        let id = |digits: &str| digits.parse::<u64>().ok().map(|id| id as u32);
        let parse = || {
            let mut parts = text.split(':');
            let end = id(parts.nth(1)?)?;
            let running = parts.next()?.split_terminator(',').map(id).collect::<Option<_>>()?;
            Some(Self { end, running })
        };
        parse().ok_or_else(|| Error::fatal(format!("`{text}` is not a snapshot of PostgreSQL's")))
    }

    /// `transaction` must have committed.
    pub fn sees(&self, transaction: u64) -> bool {
        let id = transaction as u32;
        (id.wrapping_sub(self.end) as i32) < 0 && !self.running.contains(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_is_unseen_when_listed_or_past_the_end() {
        let snapshot = Visibility::parse("10:20:10,14").unwrap();
        assert_eq!([9, 10, 14, 15, 20, 21].map(|id| snapshot.sees(id)), [true, false, false, true, false, false]);
    }

    #[test]
    fn ids_wrap_around() {
        let snapshot = Visibility::parse("4294967290:4294967301:").unwrap();
        assert_eq!([4_294_967_295, 4, 5].map(|id| snapshot.sees(id)), [true, true, false]);
    }
}
