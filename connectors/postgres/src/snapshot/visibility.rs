//! Tells which transactions a read has seen.

use pipeline_api::{Code, Error, Result};

/// An MVCC snapshot. Its transaction ids are cut to the 32 bits that the log has.
pub struct Visibility {
    /// No transaction from this id on had ended.
    xmax: u32,
    /// The earlier transactions that had not ended either.
    running: Vec<u32>,
}

impl Visibility {
    /// Parses the text of `pg_current_snapshot()`, which is `xmin:xmax:running,running`.
    pub fn parse(text: &str) -> Result<Self> {
        Self::try_parse(text)
            .ok_or_else(|| Error::new(Code::BadReply, format!("`{text}` is not a snapshot of PostgreSQL's")))
    }

    fn try_parse(text: &str) -> Option<Self> {
        let parse_id = |digits: &str| digits.parse::<u64>().ok().map(|id| id as u32);
        let mut parts = text.split(':');
        let _xmin = parts.next()?;
        let xmax = parse_id(parts.next()?)?;
        let running = parts.next()?.split_terminator(',').map(parse_id).collect::<Option<_>>()?;
        Some(Self { xmax, running })
    }

    /// Whether the read saw this transaction, which must have committed.
    pub fn sees(&self, transaction: u64) -> bool {
        let id = transaction as u32;
        // Ids wrap around, so the sign of the difference tells their order.
        let is_before_xmax = (id.wrapping_sub(self.xmax) as i32) < 0;
        is_before_xmax && !self.running.contains(&id)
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
