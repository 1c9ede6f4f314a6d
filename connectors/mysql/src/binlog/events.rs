//! Parses the binlog's events, as far as this source needs them. A type that is not known to be harmless is an error.
//!
//! In the parsers of bodies, `None` means that the event is damaged or unknown.

use mysql_async::binlog::events::{Event, EventData};
use pipeline_api::{Code, Error, Result};
use uuid::Uuid;

use super::event_type::*;
use super::settings;
use crate::ddl::SqlMode;
use crate::position::Gtid;
use crate::types::bytes::ByteReader;

/// A header has this flag if a reader that does not know the event's type may skip it.
const IGNORABLE_FLAG: u16 = 0x80;
/// A row event has this flag if its session had `foreign_key_checks = 0`.
const NO_FOREIGN_KEY_CHECKS: u64 = 2;
/// An event names a table map by a number of this many bytes.
const TABLE_NUMBER_BYTES: usize = 6;
const CHECKSUM_BYTES: usize = 4;
/// LOAD DATA, when it is logged as a statement, has this many more bytes of header than other statements.
const LOAD_DATA_HEADER_BYTES: usize = 13;

#[derive(Debug)]
pub enum Parsed<'a> {
    /// The binlog goes on in this file, at this offset.
    Rotate {
        file: String,
        offset: u64,
    },
    Start(Start),
    Statement(Statement<'a>),
    /// Describes the table that the row events after it call by this number.
    TableMap {
        table: u64,
        body: &'a [u8],
    },
    Rows(Rows<'a>),
    /// An event whose rows cannot be read. The cause names the setting that avoids it.
    UnreadableRecord {
        table: Option<u64>,
        cause: &'static str,
    },
    Commit,
    /// The first half of an XA transaction. Its decision comes later, as a statement.
    Prepare,
    /// An event that changes no row.
    Other,
}

/// The start of a transaction.
#[derive(Debug)]
pub struct Start {
    pub gtid: Option<Gtid>,
    /// The time of the commit, in microseconds since 1970.
    pub time: i64,
    /// The transaction lasts until a commit, rather than for one statement. MySQL says so with a BEGIN that follows this
    /// event, and MariaDB in the event itself.
    pub has_begun: bool,
    pub is_xa: bool,
}

#[derive(Debug)]
pub struct Statement<'a> {
    /// The session's default database.
    pub database: String,
    pub text: &'a [u8],
    pub mode: SqlMode,
    /// The databases of all tables that it has used, also through views, triggers and functions. MariaDB does not log
    /// them, and MySQL does not if there are over 16.
    pub used_databases: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Rows<'a> {
    /// The number of the event's table map.
    pub table: u64,
    pub operation: Operation,
    pub columns: usize,
    /// Each row has every column.
    pub is_complete: bool,
    /// A new image may have differences in place of a JSON document.
    pub has_json_differences: bool,
    /// Foreign keys act only if the session checks them.
    pub checks_foreign_keys: bool,
    /// The rows, one after another. An update has the old image of each row, and then the new one.
    pub images: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
}

pub fn parse(event: &Event) -> Result<Parsed<'_>> {
    let header = event.header();
    let event_type = header.event_type_raw();
    let time = i64::from(header.timestamp()) * 1_000_000;
    let parsed = match event_type {
        GTID | ANONYMOUS_GTID | TAGGED_GTID => parse_mysql_start(event, time).map(Parsed::Start),
        _ => parse_body(event_type, event.data(), header.server_id(), time),
    };

    let is_ignorable = header.flags_raw() & IGNORABLE_FLAG != 0 && event_type > LAST_KNOWN;
    match parsed {
        Some(parsed) => Ok(parsed),
        None if is_ignorable => Ok(Parsed::Other),
        None => {
            let message =
                format!("the binlog holds an event of kind {event_type} that is damaged or unknown, and may hold rows");
            Err(Error::new(Code::BadReply, message))
        }
    }
}

/// Parses any event but MySQL's GTIDs. `server` and `time` come from its header, and `time` is in microseconds.
pub fn parse_body(event_type: u8, body: &[u8], server: u32, time: i64) -> Option<Parsed<'_>> {
    let mut reader = ByteReader::new(body);
    Some(match event_type {
        ROTATE => parse_rotate(reader)?,
        MARIADB_GTID => Parsed::Start(parse_mariadb_start(reader, server, time)?),
        QUERY => Parsed::Statement(parse_statement(reader, 0)?),
        EXECUTE_LOAD_QUERY => Parsed::Statement(parse_statement(reader, LOAD_DATA_HEADER_BYTES)?),
        TABLE_MAP => {
            let table = reader.number(TABLE_NUMBER_BYTES)?;
            let _flags = reader.take(2)?;
            Parsed::TableMap { table, body: reader.rest() }
        }
        WRITE_ROWS_V1..=DELETE_ROWS_V1 | WRITE_ROWS..=DELETE_ROWS | PARTIAL_UPDATE_ROWS => {
            Parsed::Rows(parse_rows(reader, event_type)?)
        }
        XID => Parsed::Commit,
        XA_PREPARE => {
            let is_one_phase = reader.byte()? != 0;
            if is_one_phase { Parsed::Commit } else { Parsed::Prepare }
        }

        INCIDENT => Parsed::UnreadableRecord {
            table: None,
            cause: "the server reports an incident, so changes may be missing from its binlog",
        },
        COMPRESSED_QUERY => Parsed::UnreadableRecord {
            table: None,
            cause: "a statement was logged compressed. Set log_bin_compress = OFF",
        },
        FIRST_COMPRESSED_ROWS..=LAST_COMPRESSED_ROWS => Parsed::UnreadableRecord {
            table: reader.number(TABLE_NUMBER_BYTES),
            cause: "rows were logged compressed. Set log_bin_compress = OFF",
        },

        // Of a heartbeat, only the offset counts.
        HEARTBEAT | HEARTBEAT_V2 => Parsed::Other,
        // The driver inflates a compressed transaction, and its events follow it.
        TRANSACTION_PAYLOAD => Parsed::Other,
        // These go with a statement, which has an event of its own.
        INTVAR | RAND | USER_VAR | BEGIN_LOAD_QUERY | APPEND_BLOCK | DELETE_FILE | ROWS_QUERY | ANNOTATE_ROWS => {
            Parsed::Other
        }
        // These are the bookkeeping of files, GTIDs, groups and encryption.
        FORMAT_DESCRIPTION | STOP | BINLOG_CHECKPOINT | IGNORABLE | PREVIOUS_GTIDS | GTID_LIST
        | TRANSACTION_CONTEXT | VIEW_CHANGE | START_ENCRYPTION => Parsed::Other,
        _ => return None,
    })
}

fn parse_mysql_start(event: &Event, header_time: i64) -> Option<Start> {
    let start = |gtid: Option<Gtid>, commit_time: u64| {
        let time = if commit_time > 0 { commit_time as i64 } else { header_time };
        Start { gtid, time, has_begun: false, is_xa: false }
    };
    match event.read_data().ok()?? {
        EventData::GtidEvent(data) => {
            let tag = data.tag().map(ToString::to_string).unwrap_or_default();
            let gtid = Gtid::Mysql { server: Uuid::from_bytes(data.sid()), tag, number: data.gno() };
            Some(start(Some(gtid), data.immediate_commit_timestamp()))
        }
        EventData::AnonymousGtidEvent(data) => Some(start(None, data.0.immediate_commit_timestamp())),
        _ => None,
    }
}

fn parse_mariadb_start(mut reader: ByteReader, server: u32, time: i64) -> Option<Start> {
    const STANDALONE: u8 = 1;
    const PREPARED_XA: u8 = 64;

    let sequence = reader.number(8)?;
    let domain = reader.number(4)? as u32;
    let flags = reader.byte()?;
    let gtid = Some(Gtid::Mariadb { domain, server, sequence });
    Some(Start { gtid, time, has_begun: flags & STANDALONE == 0, is_xa: flags & PREPARED_XA != 0 })
}

fn parse_rotate(mut reader: ByteReader) -> Option<Parsed<'static>> {
    let offset = reader.number(8)?;
    let rest = reader.rest();

    // A file's name ends in a dot and six or more digits. What may follow is a checksum that the driver has left in place.
    let dot = rest.windows(7).rposition(|part| part[0] == b'.' && part[1..].iter().all(u8::is_ascii_digit))?;
    let has_checksum = !rest[dot + 1..].iter().all(u8::is_ascii_digit);
    let name = if has_checksum { &rest[..rest.len() - CHECKSUM_BYTES] } else { rest };
    Some(Parsed::Rotate { file: String::from_utf8_lossy(name).into_owned(), offset })
}

fn parse_statement(mut reader: ByteReader<'_>, extra_header_bytes: usize) -> Option<Statement<'_>> {
    let _thread_and_duration = reader.take(8)?;
    let database_length = reader.byte()?;
    let _error_number = reader.take(2)?;
    let settings_length = reader.number(2)? as usize;
    let _extra_header = reader.take(extra_header_bytes)?;

    let settings = reader.take(settings_length)?;
    let database = String::from_utf8_lossy(reader.take(database_length.into())?).into_owned();
    let _terminator = reader.byte()?;
    Some(Statement {
        database,
        text: reader.rest(),
        mode: settings::sql_mode(settings),
        used_databases: settings::used_databases(settings),
    })
}

fn parse_rows(mut reader: ByteReader<'_>, event_type: u8) -> Option<Rows<'_>> {
    let operation = match event_type {
        WRITE_ROWS_V1 | WRITE_ROWS => Operation::Insert,
        UPDATE_ROWS_V1 | UPDATE_ROWS | PARTIAL_UPDATE_ROWS => Operation::Update,
        _ => Operation::Delete,
    };
    let table = reader.number(TABLE_NUMBER_BYTES)?;
    let checks_foreign_keys = reader.number(2)? & NO_FOREIGN_KEY_CHECKS == 0;
    if event_type >= WRITE_ROWS {
        // The second version has extra data, whose length counts its own two bytes.
        let length = reader.number(2)? as usize;
        let _extra_data = reader.take(length.checked_sub(2)?)?;
    }

    let columns = reader.packed_number()?;
    let images_per_row = if operation == Operation::Update { 2 } else { 1 };
    let mut is_complete = true;
    for _ in 0..images_per_row {
        let present = reader.bitmap(columns)?;
        is_complete &= (0..columns).all(|column| present.is_set(column));
    }
    let has_json_differences = event_type == PARTIAL_UPDATE_ROWS;
    Some(Rows {
        table,
        operation,
        columns,
        is_complete,
        has_json_differences,
        checks_foreign_keys,
        images: reader.rest(),
    })
}
