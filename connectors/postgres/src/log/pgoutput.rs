//! The messages of the replication stream and of `pgoutput`, protocol version 1.

use pipeline_api::{Error, Result};

use crate::lsn::Lsn;

pub const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// Between transactions: every commit before `position` has been sent.
    Keepalive {
        position: Lsn,
    },
    /// Times are in microseconds since 1970, by the server's clock.
    Begin {
        commit: Lsn,
        committed_at: i64,
        sent_at: i64,
        transaction: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    Row(Row<'a>),
    Truncate {
        tables: Vec<u32>,
    },
    /// Carries no rows: an origin, a type's name or an application's message.
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Relation {
    pub oid: u32,
    pub has_full_identity: bool,
    pub columns: Vec<RelationColumn>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    pub in_identity: bool,
}

/// An insert has only `new`, and a delete only `old`.
#[derive(Debug, PartialEq)]
pub struct Row<'a> {
    pub table: u32,
    pub old: Option<Tuple<'a>>,
    /// Otherwise `old` holds just the key.
    pub old_is_whole: bool,
    pub new: Option<Tuple<'a>>,
    pub is_update: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Field<'a> {
    Null,
    /// A TOASTed value that the update left alone.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Field<'a> {
    pub fn text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// A row's values, which have been checked to be well formed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuple<'a> {
    pub len: usize,
    bytes: &'a [u8],
}

impl<'a> Tuple<'a> {
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let mut reader = Reader(self.bytes);
        std::iter::from_fn(move || reader.field())
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn count(&mut self) -> Option<usize> {
        self.array().map(u16::from_be_bytes).map(usize::from)
    }

    fn word(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn lsn(&mut self) -> Option<Lsn> {
        self.array().map(u64::from_be_bytes).map(Lsn)
    }

    fn time(&mut self) -> Option<i64> {
        self.array().map(i64::from_be_bytes)?.checked_add(MICROS_FROM_1970_TO_2000)
    }

    fn string(&mut self) -> Option<&'a str> {
        let text = self.0.split_off(..self.0.iter().position(|&byte| byte == 0)?)?;
        self.byte()?;
        std::str::from_utf8(text).ok()
    }

    fn field(&mut self) -> Option<Field<'a>> {
        match self.byte()? {
            b'n' => Some(Field::Null),
            b'u' => Some(Field::Unchanged),
            b't' => {
                let length = self.word()? as usize;
                self.0.split_off(..length).map(Field::Text)
            }
            _ => None,
        }
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        let len = self.count()?;
        let start = self.0;
        for _ in 0..len {
            self.field()?;
        }
        Some(Tuple { len, bytes: &start[..start.len() - self.0.len()] })
    }

    fn relation(&mut self) -> Option<Relation> {
        let oid = self.word()?;
        let _namespace = self.string()?;
        let _name = self.string()?;
        let identity = self.byte()?;
        let count = self.count()?;
        let mut column = || {
            let flags = self.byte()?;
            let name = self.string()?;
            let type_oid = self.word()?;
            let typmod = self.word()?;
            Some(RelationColumn { name: name.to_owned(), type_oid, typmod: typmod as i32, in_identity: flags & 1 == 1 })
        };
        Some(Relation {
            oid,
            has_full_identity: identity == b'f',
            columns: (0..count).map(|_| column()).collect::<Option<_>>()?,
        })
    }

    fn row(&mut self, kind: u8) -> Option<Row<'a>> {
        let mut row = Row { table: self.word()?, old: None, old_is_whole: false, new: None, is_update: kind == b'U' };
        if kind != b'I' && matches!(self.0.first()?, b'K' | b'O') {
            row.old_is_whole = self.byte()? == b'O';
            row.old = Some(self.tuple()?);
        }
        if kind != b'D' {
            self.byte().filter(|&tag| tag == b'N')?;
            row.new = Some(self.tuple()?);
        }
        (self.0.is_empty() && row.old.or(row.new).is_some()).then_some(row)
    }

    fn message(&mut self) -> Option<Message<'a>> {
        match self.byte()? {
            b'k' => return Some(Message::Keepalive { position: self.lsn()? }),
            b'w' => {}
            _ => return None,
        }
        let _start = self.lsn()?;
        let _end = self.lsn()?;
        let sent_at = self.time()?;
        Some(match self.byte()? {
            b'B' => {
                Message::Begin { commit: self.lsn()?, committed_at: self.time()?, transaction: self.word()?, sent_at }
            }
            b'C' => {
                let _flags = self.byte()?;
                let _commit = self.lsn()?;
                Message::Commit { end: self.lsn()? }
            }
            b'R' => Message::Relation(self.relation()?),
            kind @ (b'I' | b'U' | b'D') => Message::Row(self.row(kind)?),
            b'T' => {
                let count = self.word()?;
                let _options = self.byte()?;
                Message::Truncate { tables: (0..count).map(|_| self.word()).collect::<Option<_>>()? }
            }
            b'O' | b'Y' | b'M' => Message::Other,
            _ => return None,
        })
    }
}

/// Parses the body of a CopyData message.
pub fn parse(body: &[u8]) -> Result<Message<'_>> {
    Reader(body).message().ok_or_else(|| Error::fatal("the log holds a message that is damaged or of an unknown kind"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framed(payload: &[u8]) -> Vec<u8> {
        [b"w", &[0; 24][..], payload].concat()
    }

    fn samples() -> Vec<Vec<u8>> {
        [
            &b"B\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\x02\0\0\0\x07"[..],
            b"R\0\0\0\x09public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
            b"I\0\0\0\x09N\0\x02t\0\0\0\x0242n",
            b"U\0\0\0\x09K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u",
            b"D\0\0\0\x09O\0\x01t\0\0\0\x011",
            b"T\0\0\0\x02\0\0\0\0\x09\0\0\0\x0a",
        ]
        .map(framed)
        .to_vec()
    }

    #[test]
    fn an_update_has_its_old_key_and_its_new_row() {
        let samples = samples();
        let Ok(Message::Row(row)) = parse(&samples[3]) else { panic!("not a row") };
        assert_eq!((row.table, row.is_update, row.old_is_whole), (9, true, false));
        assert_eq!(row.old.unwrap().fields().collect::<Vec<_>>(), [Field::Text(b"1"), Field::Null]);
        assert_eq!(row.new.unwrap().fields().collect::<Vec<_>>(), [Field::Text(b"2"), Field::Unchanged]);
    }

    #[test]
    fn every_truncated_message_is_an_error() {
        for sample in samples() {
            assert!(parse(&sample).is_ok());
            for length in 0..sample.len() {
                assert!(parse(&sample[..length]).is_err(), "{sample:?} cut at {length}");
            }
        }
    }

    #[test]
    fn an_altered_message_is_an_error_or_well_formed() {
        let mut random = fastrand::Rng::with_seed(1);
        let samples = samples();
        for _ in 0..50_000 {
            let mut sample = random.choice(&samples).unwrap().clone();
            for _ in 0..random.usize(1..4) {
                let index = random.usize(..sample.len());
                sample[index] = random.u8(..);
            }
            if let Ok(Message::Row(row)) = parse(&sample) {
                assert!(row.old.iter().chain(&row.new).all(|tuple| tuple.fields().count() == tuple.len));
            }
        }
    }
}
