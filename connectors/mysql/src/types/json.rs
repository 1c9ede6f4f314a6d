//! Writes MySQL's binary JSON as the very text that a query gives for it.
//!
//! Throughout this file, `None` means that the document is damaged.

use std::io::Write;

use base64::Engine;

use super::bytes::{ByteReader, little_endian};
use super::{decimal, type_code};

/// The server allows a depth of 100.
const MAX_DEPTH: usize = 128;
/// The server breaks base64 into lines of this length.
const BASE64_LINE_BYTES: usize = 76;

// The tags that give the type of a value.
const SMALL_OBJECT: u8 = 0;
const LARGE_OBJECT: u8 = 1;
const SMALL_ARRAY: u8 = 2;
const LARGE_ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;
const INT64: u8 = 9;
const UINT64: u8 = 10;
const DOUBLE: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 15;
/// This tag is not the server's. It marks a document that a partial update has turned into text already.
pub(super) const TEXT: u8 = 0xff;

/// Appends the document's text.
pub fn write(document: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let Some((tag, body)) = document.split_first() else {
        // A NOT NULL column is empty in the rows that are older than it.
        out.extend_from_slice(b"null");
        return Some(());
    };
    if *tag == TEXT {
        return out.write_all(body).ok();
    }
    Writer { out, members_left: document.len() }.value(*tag, body, 0)
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    /// Members may not share their bytes, so a document has no more members than bytes. This bounds the work on a
    /// damaged one.
    members_left: usize,
}

impl Writer<'_> {
    fn value(&mut self, tag: u8, body: &[u8], depth: usize) -> Option<()> {
        let mut reader = ByteReader::new(body);
        match tag {
            SMALL_OBJECT | LARGE_OBJECT | SMALL_ARRAY | LARGE_ARRAY if depth < MAX_DEPTH => {
                self.container(tag, body, depth)
            }
            LITERAL => self.out.write_all(literal(reader.byte()?)?.as_bytes()).ok(),
            INT16 => write!(self.out, "{}", reader.number(2)? as i16).ok(),
            INT32 => write!(self.out, "{}", reader.number(4)? as i32).ok(),
            INT64 => write!(self.out, "{}", reader.number(8)? as i64).ok(),
            UINT16 => write!(self.out, "{}", reader.number(2)?).ok(),
            UINT32 => write!(self.out, "{}", reader.number(4)?).ok(),
            UINT64 => write!(self.out, "{}", reader.number(8)?).ok(),
            DOUBLE => self.out.write_all(double_to_text(f64::from_bits(reader.number(8)?))?.as_bytes()).ok(),
            STRING => self.string(varint_prefixed_bytes(reader)?),
            OPAQUE => {
                let code = reader.byte()?;
                self.opaque(code, varint_prefixed_bytes(reader)?)
            }
            _ => None,
        }
    }

    fn string(&mut self, bytes: &[u8]) -> Option<()> {
        serde_json::to_writer(&mut self.out, std::str::from_utf8(bytes).ok()?).ok()
    }

    /// Writes an object or an array. Its body has its count of members, its size, an entry for each key, and an entry for
    /// each value. An entry gives an offset into the body, unless its value is small enough to stand in the entry itself.
    fn container(&mut self, tag: u8, body: &[u8], depth: usize) -> Option<()> {
        let is_object = matches!(tag, SMALL_OBJECT | LARGE_OBJECT);
        let is_large = matches!(tag, LARGE_OBJECT | LARGE_ARRAY);
        let offset_bytes = if is_large { 4 } else { 2 };

        let mut entries = ByteReader::new(body);
        let count = entries.number(offset_bytes)? as usize;
        let size = entries.number(offset_bytes)? as usize;
        self.members_left = self.members_left.checked_sub(count)?;
        let body = body.get(..size)?;
        let key_entry_bytes = if is_object { offset_bytes + 2 } else { 0 };
        let mut key_entries = ByteReader::new(entries.take(count * key_entry_bytes)?);

        self.out.push(if is_object { b'{' } else { b'[' });
        for index in 0..count {
            if index > 0 {
                self.out.extend_from_slice(b", ");
            }
            if is_object {
                let offset = key_entries.number(offset_bytes)? as usize;
                let length = key_entries.number(2)? as usize;
                self.string(body.get(offset..offset + length)?)?;
                self.out.extend_from_slice(b": ");
            }

            let value_tag = entries.byte()?;
            let entry = entries.take(offset_bytes)?;
            let is_inline =
                matches!(value_tag, LITERAL | INT16 | UINT16) || (is_large && matches!(value_tag, INT32 | UINT32));
            let value = if is_inline { entry } else { body.get(little_endian(entry) as usize..)? };
            self.value(value_tag, value, depth + 1)?;
        }
        self.out.push(if is_object { b'}' } else { b']' });
        Some(())
    }

    /// Writes a value of the SQL type that `code` names.
    fn opaque(&mut self, code: u8, bytes: &[u8]) -> Option<()> {
        match (code, bytes) {
            (type_code::DECIMAL, [precision, scale, digits @ ..]) => {
                decimal::write_text(digits, *precision, *scale, self.out).ok()
            }
            (type_code::DATE, _) => self.string(PackedTime::read(bytes).to_date().as_bytes()),
            (type_code::TIME, _) => self.string(PackedTime::read(bytes).to_time().as_bytes()),
            (type_code::TIMESTAMP | type_code::DATETIME, _) => {
                self.string(PackedTime::read(bytes).to_datetime().as_bytes())
            }
            (type_code::VAR_STRING, _) => self.string(bytes),
            _ => {
                let encoded = base64::engine::general_purpose::STANDARD.encode(bytes);
                let lines: Vec<&[u8]> = encoded.as_bytes().chunks(BASE64_LINE_BYTES).collect();
                let mut text = format!("base64:type{code}:").into_bytes();
                text.extend(lines.join(&b'\n'));
                self.string(&text)
            }
        }
    }
}

/// A date or a time in a document. It is a signed number of 8 bytes, whose low 24 bits are the microseconds.
struct PackedTime {
    is_negative: bool,
    /// The fields from the seconds up, packed as they are in a row event's TIME or DATETIME.
    whole: u64,
    micros: u64,
}

impl PackedTime {
    fn read(bytes: &[u8]) -> Self {
        let number = little_endian(bytes.get(..8).unwrap_or_default()) as i64;
        let magnitude = number.unsigned_abs();
        Self { is_negative: number < 0, whole: magnitude >> 24, micros: magnitude & 0xff_ffff }
    }

    fn to_date(&self) -> String {
        let year_and_month = self.whole >> 22;
        format!("{:04}-{:02}-{:02}", year_and_month / 13, year_and_month % 13, (self.whole >> 17) & 31)
    }

    fn to_time(&self) -> String {
        let sign = if self.is_negative { "-" } else { "" };
        format!("{sign}{}", self.to_clock(self.whole >> 12))
    }

    fn to_datetime(&self) -> String {
        format!("{} {}", self.to_date(), self.to_clock((self.whole >> 12) & 31))
    }

    fn to_clock(&self, hours: u64) -> String {
        format!("{hours:02}:{:02}:{:02}.{:06}", (self.whole >> 6) & 63, self.whole & 63, self.micros)
    }
}

fn literal(number: u8) -> Option<&'static str> {
    ["null", "true", "false"].get(usize::from(number)).copied()
}

/// Reads bytes that follow their length, which takes seven bits of each of its own bytes.
fn varint_prefixed_bytes(mut reader: ByteReader<'_>) -> Option<&[u8]> {
    let mut length = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = reader.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return reader.take(length);
        }
    }
    None
}

/// The server writes the shortest digits, with an exponent only outside 1e-15 to 1e15, and never like an integer.
fn double_to_text(number: f64) -> Option<String> {
    let scientific = format!("{number:e}");
    let (mantissa, exponent) = scientific.split_once('e')?;
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    let digits_before_point = exponent.parse::<i32>().ok()? + 1;
    let is_whole = digits <= digits_before_point;

    if digits_before_point < -14 || (digits_before_point > 15 && is_whole) {
        Some(scientific)
    } else if is_whole {
        Some(format!("{number}.0"))
    } else {
        Some(number.to_string())
    }
}
