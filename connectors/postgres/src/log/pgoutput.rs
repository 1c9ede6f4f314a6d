//! Parses the messages of the replication stream and of `pgoutput`, protocol version 1.

use pipeline_api::{Code, Error, Result};

use crate::lsn::Lsn;

/// The protocol counts time from the year 2000.
pub const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

// The stream has two kinds of message. The second wraps a message of `pgoutput`.
pub const KEEPALIVE: u8 = b'k';
const WAL_DATA: u8 = b'w';

// These are the kinds of message of `pgoutput`.
const BEGIN: u8 = b'B';
const COMMIT: u8 = b'C';
const RELATION: u8 = b'R';
const INSERT: u8 = b'I';
const UPDATE: u8 = b'U';
const DELETE: u8 = b'D';
const TRUNCATE: u8 = b'T';
const ORIGIN: u8 = b'O';
const TYPE: u8 = b'Y';
const LOGICAL_MESSAGE: u8 = b'M';

// One of these comes before each tuple of a row.
const OLD_KEY: u8 = b'K';
const OLD_ROW: u8 = b'O';
const NEW_ROW: u8 = b'N';

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// Between two transactions, this says that every commit before `position` has been sent.
    Keepalive {
        position: Lsn,
    },
    /// The times are in microseconds since 1970, by the server's clock.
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
    /// A message that carries no rows: an origin, a type's name, a mark or an application's message.
    Other,
}

/// The columns that a table's rows have from here on.
#[derive(Debug, Clone, PartialEq)]
pub struct Relation {
    pub oid: u32,
    pub has_full_identity: bool,
    pub columns: Vec<RelationColumn>,
}

impl Relation {
    /// The relation without the columns at these places.
    pub fn without(&self, skipped: &[usize]) -> Self {
        let kept = self.columns.iter().enumerate().filter(|(index, _)| !skipped.contains(index));
        Self { columns: kept.map(|(_, column)| column.clone()).collect(), ..*self }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    /// The column is a part of the table's replica identity.
    pub in_identity: bool,
}

/// An insert, an update or a delete. An insert has only `new`, and a delete only `old`.
#[derive(Debug, PartialEq)]
pub struct Row<'a> {
    /// The oid of the row's table.
    pub table: u32,
    pub old: Option<Tuple<'a>>,
    /// The old tuple has every column. Otherwise it has just the key.
    pub old_is_whole: bool,
    pub new: Option<Tuple<'a>>,
    pub is_update: bool,
}

impl<'a> Row<'a> {
    /// The row without the fields at these places, which must be in order.
    #[inline]
    pub fn without(&self, skipped: &'a [usize]) -> Self {
        let narrow = |tuple: Tuple<'a>| Tuple { len: tuple.len.saturating_sub(skipped.len()), skipped, ..tuple };
        Self { old: self.old.map(narrow), new: self.new.map(narrow), ..*self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Field<'a> {
    Null,
    /// A TOAST value that the update has not changed, and that the log leaves out.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Field<'a> {
    pub fn text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// A row's fields, which have been checked to be well formed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuple<'a> {
    /// How many fields the tuple has.
    pub len: usize,
    bytes: &'a [u8],
    /// The places of the fields in `bytes` that do not count, in order.
    skipped: &'a [usize],
}

impl<'a> Tuple<'a> {
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let mut parser = Parser { rest: self.bytes };
        let mut skipped = self.skipped.iter().peekable();
        let fields = std::iter::from_fn(move || parser.field()).enumerate();
        fields.filter(move |(index, _)| skipped.next_if_eq(&index).is_none()).map(|(_, field)| field)
    }

    /// The text of each field, with `None` for one that is NULL or left out.
    pub fn values(self) -> Vec<Option<&'a [u8]>> {
        self.fields().map(Field::text).collect()
    }
}

/// Parses the body of a CopyData message.
pub fn parse(body: &[u8]) -> Result<Message<'_>> {
    let damaged = || Error::new(Code::BadReply, "the log holds a message that is damaged or of an unknown kind");
    Parser { rest: body }.stream_message().ok_or_else(damaged)
}

/// Each method takes one item off the front, and returns `None` if that item is cut short or malformed.
struct Parser<'a> {
    rest: &'a [u8],
}

impl<'a> Parser<'a> {
    fn stream_message(&mut self) -> Option<Message<'a>> {
        match self.u8()? {
            KEEPALIVE => Some(Message::Keepalive { position: self.lsn()? }),
            WAL_DATA => {
                let _start = self.lsn()?;
                let _end = self.lsn()?;
                let sent_at = self.time()?;
                self.pgoutput_message(sent_at)
            }
            _ => None,
        }
    }

    fn pgoutput_message(&mut self, sent_at: i64) -> Option<Message<'a>> {
        match self.u8()? {
            BEGIN => {
                let commit = self.lsn()?;
                let committed_at = self.time()?;
                let transaction = self.u32()?;
                Some(Message::Begin { commit, committed_at, sent_at, transaction })
            }
            COMMIT => {
                let _flags = self.u8()?;
                let _commit = self.lsn()?;
                Some(Message::Commit { end: self.lsn()? })
            }
            RELATION => self.relation().map(Message::Relation),
            kind @ (INSERT | UPDATE | DELETE) => self.row(kind).map(Message::Row),
            TRUNCATE => {
                let count = self.u32()?;
                let _options = self.u8()?;
                let tables = (0..count).map(|_| self.u32()).collect::<Option<_>>()?;
                Some(Message::Truncate { tables })
            }
            ORIGIN | TYPE | LOGICAL_MESSAGE => Some(Message::Other),
            _ => None,
        }
    }

    fn relation(&mut self) -> Option<Relation> {
        let oid = self.u32()?;
        let _namespace = self.string()?;
        let _name = self.string()?;
        let replica_identity = self.u8()?;
        let count = self.count()?;
        let columns = (0..count).map(|_| self.relation_column()).collect::<Option<_>>()?;
        Some(Relation { oid, has_full_identity: replica_identity == b'f', columns })
    }

    fn relation_column(&mut self) -> Option<RelationColumn> {
        let flags = self.u8()?;
        let name = self.string()?.to_owned();
        let type_oid = self.u32()?;
        let typmod = self.u32()? as i32;
        Some(RelationColumn { name, type_oid, typmod, in_identity: flags & 1 == 1 })
    }

    fn row(&mut self, kind: u8) -> Option<Row<'a>> {
        let table = self.u32()?;
        let mut row = Row { table, old: None, old_is_whole: false, new: None, is_update: kind == UPDATE };
        if kind != INSERT && matches!(*self.rest.first()?, OLD_KEY | OLD_ROW) {
            row.old_is_whole = self.u8()? == OLD_ROW;
            row.old = Some(self.tuple()?);
        }
        if kind != DELETE {
            if self.u8()? != NEW_ROW {
                return None;
            }
            row.new = Some(self.tuple()?);
        }

        let has_tuple = row.old.is_some() || row.new.is_some();
        (has_tuple && self.rest.is_empty()).then_some(row)
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        let len = self.count()?;
        let start = self.rest;
        for _ in 0..len {
            self.field()?;
        }
        Some(Tuple { len, bytes: &start[..start.len() - self.rest.len()], skipped: &[] })
    }

    fn field(&mut self) -> Option<Field<'a>> {
        match self.u8()? {
            b'n' => Some(Field::Null),
            b'u' => Some(Field::Unchanged),
            b't' => {
                let length = self.u32()? as usize;
                self.rest.split_off(..length).map(Field::Text)
            }
            _ => None,
        }
    }

    /// Takes a string that ends in a zero byte.
    fn string(&mut self) -> Option<&'a str> {
        let length = self.rest.iter().position(|&byte| byte == 0)?;
        let text = self.rest.split_off(..length)?;
        let _zero = self.u8()?;
        std::str::from_utf8(text).ok()
    }

    /// Takes a time, and returns it in microseconds since 1970.
    fn time(&mut self) -> Option<i64> {
        i64::from_be_bytes(self.bytes()?).checked_add(MICROS_FROM_1970_TO_2000)
    }

    fn lsn(&mut self) -> Option<Lsn> {
        Some(Lsn(u64::from_be_bytes(self.bytes()?)))
    }

    /// Takes a number of columns.
    fn count(&mut self) -> Option<usize> {
        Some(u16::from_be_bytes(self.bytes()?).into())
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.bytes()?))
    }

    fn u8(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }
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
