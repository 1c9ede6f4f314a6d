//! The binlog's events, as far as this source needs them. A kind that is not known to be harmless is an error.

use mysql_async::binlog::events::{Event, EventData};
use pipeline_api::{Code, Error, Result};
use uuid::Uuid;

use crate::position::gtid::Gtid;
use crate::types::bytes::ByteReader;

#[derive(Debug)]
pub enum Parsed<'a> {
    Rotate {
        file: String,
        offset: u64,
    },
    Start(Start),
    Statement(Statement<'a>),
    TableMap {
        table: u64,
        body: &'a [u8],
    },
    Rows(Rows<'a>),
    /// An event whose rows cannot be read, with the setting that avoids it.
    UnreadableRecord {
        table: Option<u64>,
        cause: &'static str,
    },
    Commit,
    /// The first half of an XA transaction. Its decision comes later, as a statement.
    Prepare,
    Other,
}

#[derive(Debug)]
pub struct Start {
    pub gtid: Option<Gtid>,
    /// Microseconds since 1970.
    pub time: i64,
    /// MariaDB writes no BEGIN.
    pub has_begun: bool,
    pub is_xa: bool,
}

#[derive(Debug)]
pub struct Statement<'a> {
    pub database: String,
    pub text: &'a [u8],
    /// Otherwise an ALTER may have cut values to fit.
    pub is_strict: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Rows<'a> {
    pub table: u64,
    pub has_old: bool,
    pub has_new: bool,
    pub columns: usize,
    /// Whether each row has every column.
    pub is_complete: bool,
    pub images: &'a [u8],
}

const IGNORABLE: u16 = 0x80;

pub fn parse(event: &Event) -> Result<Parsed<'_>> {
    let header = event.header();
    let kind = header.event_type_raw();
    let seconds = i64::from(header.timestamp());
    let parsed = match kind {
        33 | 34 | 42 => match event.read_data() {
            Ok(Some(EventData::GtidEvent(gtid))) => {
                let tag = gtid.tag().map(ToString::to_string).unwrap_or_default();
                Some(start(
                    Some(Gtid::Mysql { server: Uuid::from_bytes(gtid.sid()), tag, number: gtid.gno() }),
                    gtid.immediate_commit_timestamp(),
                    seconds,
                ))
            }
            Ok(Some(EventData::AnonymousGtidEvent(anonymous))) => {
                Some(start(None, anonymous.0.immediate_commit_timestamp(), seconds))
            }
            _ => None,
        },
        _ => parse_body(kind, event.data(), header.server_id(), seconds),
    };
    let parsed = parsed.or((header.flags_raw() & IGNORABLE != 0 && kind > 42).then_some(Parsed::Other));
    parsed.ok_or_else(|| {
        Error::new(
            Code::BadReply,
            format!("the binlog holds an event of kind {kind} that is damaged or unknown, and may hold rows"),
        )
    })
}

fn start(gtid: Option<Gtid>, micros: u64, seconds: i64) -> Parsed<'static> {
    Parsed::Start(Start {
        gtid,
        time: if micros > 0 { micros as i64 } else { seconds * 1_000_000 },
        has_begun: false,
        is_xa: false,
    })
}

pub fn parse_body(kind: u8, body: &[u8], server: u32, seconds: i64) -> Option<Parsed<'_>> {
    let mut reader = ByteReader(body);
    Some(match kind {
        2 => Parsed::Statement(statement(reader, 0)?),
        // LOAD DATA, logged as a statement.
        18 => Parsed::Statement(statement(reader, 13)?),
        4 => {
            let offset = reader.number(8)?;
            // A file's name ends in its number. What may follow is a checksum that the crate has left in place.
            let dot =
                reader.0.windows(7).rposition(|part| part[0] == b'.' && part[1..].iter().all(u8::is_ascii_digit))?;
            let digits = reader.0[dot + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            let end =
                if dot + 1 + digits == reader.0.len() { reader.0.len() } else { reader.0.len().checked_sub(4)? };
            Parsed::Rotate { file: String::from_utf8_lossy(&reader.0[..end]).into_owned(), offset }
        }
        38 if reader.byte()? == 0 => Parsed::Prepare,
        16 | 38 => Parsed::Commit,
        19 => Parsed::TableMap { table: reader.number(6)?, body: reader.0.get(2..)? },
        23..=25 => Parsed::Rows(rows(reader, kind - 23, false)?),
        30..=32 => Parsed::Rows(rows(reader, kind - 30, true)?),
        26 => Parsed::UnreadableRecord {
            table: None,
            cause: "the server reports an incident, so changes may be missing from its binlog",
        },
        39 => Parsed::UnreadableRecord {
            table: reader.number(6),
            cause: "a JSON update was logged in part. Set binlog_row_value_options = ''",
        },
        // Heartbeats, whose offset is all that counts, and a compressed transaction, whose events follow it.
        27 | 41 | 40 => Parsed::Other,
        162 => {
            let sequence = reader.number(8)?;
            let domain = reader.number(4)? as u32;
            let flags = reader.byte()?;
            let gtid = Some(Gtid::Mariadb { domain, server, sequence });
            Parsed::Start(Start { gtid, time: seconds * 1_000_000, has_begun: flags & 1 == 0, is_xa: flags & 64 != 0 })
        }
        165 => Parsed::UnreadableRecord {
            table: None,
            cause: "a statement was logged compressed. Set log_bin_compress = OFF",
        },
        166..=171 => Parsed::UnreadableRecord {
            table: reader.number(6),
            cause: "rows were logged compressed. Set log_bin_compress = OFF",
        },
        // What goes with a statement, and the bookkeeping of files, GTIDs, groups and encryption.
        3 | 5 | 9 | 11 | 13 | 14 | 15 | 17 | 28 | 29 | 35 | 36 | 37 | 160 | 161 | 163 | 164 => Parsed::Other,
        _ => return None,
    })
}

fn statement(mut reader: ByteReader<'_>, extra_header: usize) -> Option<Statement<'_>> {
    const STRICT_MODES: u64 = 0b11 << 21;
    let _thread_and_time = reader.take(8)?;
    let database_length = reader.byte()?;
    let _error = reader.take(2)?;
    let settings_length = reader.number(2)? as usize;
    reader.take(extra_header)?;
    let mode = match reader.take(settings_length)? {
        [0, _, _, _, _, 1, mode @ ..] | [1, mode @ ..] => ByteReader(mode).number(8),
        _ => None,
    };
    let database = String::from_utf8_lossy(reader.take(database_length.into())?).into_owned();
    Some(Statement { database, text: reader.0.get(1..)?, is_strict: mode.is_some_and(|mode| mode & STRICT_MODES != 0) })
}

/// `operation` is 0 for inserts, 1 for updates and 2 for deletes.
fn rows(mut reader: ByteReader<'_>, operation: u8, has_extra: bool) -> Option<Rows<'_>> {
    let table = reader.number(6)?;
    let _flags = reader.take(2)?;
    if has_extra {
        let length = reader.number(2)? as usize;
        reader.take(length.checked_sub(2)?)?;
    }
    let columns = reader.packed()?;
    let mut is_complete = true;
    for _ in 0..if operation == 1 { 2 } else { 1 } {
        let present = reader.take(columns.div_ceil(8))?;
        is_complete &= (0..columns).all(|column| present[column / 8] >> (column % 8) & 1 == 1);
    }
    Some(Rows { table, has_old: operation > 0, has_new: operation < 2, columns, is_complete, images: reader.0 })
}
