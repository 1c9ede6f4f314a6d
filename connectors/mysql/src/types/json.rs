//! MySQL's binary JSON, written as the very text that a query gives for it.

use std::io::Write;

use base64::Engine;

use crate::types::bytes::{ByteReader, little_endian};
use crate::types::decimal;

/// The server allows 100.
const DEEPEST: usize = 128;

/// `None` if the document is damaged.
pub fn write(document: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // Members may not share their bytes, so each one read uses up at least one.
    let mut writer = Writer { out, members_left: document.len() };
    match document.split_first() {
        Some((kind, body)) => writer.value(*kind, body, 0),
        // What a NOT NULL column holds in rows that are older than it.
        None => writer.put(b"null"),
    }
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    members_left: usize,
}

impl Writer<'_> {
    fn put(&mut self, text: &[u8]) -> Option<()> {
        self.out.extend_from_slice(text);
        Some(())
    }

    fn string(&mut self, bytes: &[u8]) -> Option<()> {
        serde_json::to_writer(&mut self.out, std::str::from_utf8(bytes).ok()?).ok()
    }

    fn value(&mut self, kind: u8, body: &[u8], depth: usize) -> Option<()> {
        let mut reader = ByteReader(body);
        match kind {
            0..=3 if depth < DEEPEST => self.container(body, kind < 2, if kind % 2 == 1 { 4 } else { 2 }, depth),
            4 => self.put([&b"null"[..], b"true", b"false"].get(usize::from(reader.byte()?))?),
            5 => write!(self.out, "{}", reader.number(2)? as i16).ok(),
            7 => write!(self.out, "{}", reader.number(4)? as i32).ok(),
            9 => write!(self.out, "{}", reader.number(8)? as i64).ok(),
            6 | 8 | 10 => write!(self.out, "{}", reader.number(1 << (kind / 2 - 2))?).ok(),
            11 => self.put(double(f64::from_bits(reader.number(8)?))?.as_bytes()),
            12 => self.string(counted(reader)?),
            15 => self.opaque(reader.byte()?, counted(reader)?),
            _ => None,
        }
    }

    /// Counts and offsets take `width` bytes. All keys' entries come first, then all values' entries.
    fn container(&mut self, body: &[u8], is_object: bool, width: usize, depth: usize) -> Option<()> {
        let mut values = ByteReader(body);
        let count = values.number(width)? as usize;
        let size = values.number(width)? as usize;
        self.members_left = self.members_left.checked_sub(count)?;
        let body = body.get(..size)?;
        let mut keys = ByteReader(values.take(if is_object { count * (width + 2) } else { 0 })?);
        self.put(if is_object { b"{" } else { b"[" })?;
        for index in 0..count {
            self.put(if index > 0 { b", " } else { b"" })?;
            if is_object {
                let offset = keys.number(width)? as usize;
                let length = keys.number(2)? as usize;
                self.string(body.get(offset..offset + length)?)?;
                self.put(b": ")?;
            }
            let kind = values.byte()?;
            let entry = values.take(width)?;
            let is_inline = matches!(kind, 4..=6) || (width == 4 && matches!(kind, 7 | 8));
            self.value(kind, if is_inline { entry } else { body.get(little_endian(entry) as usize..)? }, depth + 1)?;
        }
        self.put(if is_object { b"}" } else { b"]" })
    }

    /// A value of an SQL type, which `column_type` names.
    fn opaque(&mut self, column_type: u8, bytes: &[u8]) -> Option<()> {
        let packed = little_endian(bytes.get(..8).unwrap_or_default()) as i64;
        let whole = packed.unsigned_abs() >> 24;
        let micros = packed.unsigned_abs() & 0xff_ffff;
        let date = || format!("{:04}-{:02}-{:02}", (whole >> 22) / 13, (whole >> 22) % 13, whole >> 17 & 31);
        let clock = |hours| format!("{hours:02}:{:02}:{:02}.{micros:06}", whole >> 6 & 63, whole & 63);
        match (column_type, bytes) {
            (246, [precision, scale, digits @ ..]) => decimal::decimal_text(digits, *precision, *scale, self.out).ok(),
            (10, _) => self.string(date().as_bytes()),
            (11, _) => self.string(format!("{}{}", if packed < 0 { "-" } else { "" }, clock(whole >> 12)).as_bytes()),
            (7 | 12, _) => self.string(format!("{} {}", date(), clock(whole >> 12 & 31)).as_bytes()),
            (253, _) => self.string(bytes),
            _ => {
                let encoded = base64::engine::general_purpose::STANDARD.encode(bytes);
                let lines = encoded.as_bytes().chunks(76).collect::<Vec<_>>().join(&b'\n');
                self.string(&[format!("base64:type{column_type}:").as_bytes(), &lines].concat())
            }
        }
    }
}

/// Bytes that follow their length, which takes seven bits of each of its own bytes.
fn counted(mut reader: ByteReader<'_>) -> Option<&[u8]> {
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

/// The shortest digits, with an exponent only outside 1e-15 to 1e15, and never looking like an integer.
fn double(number: f64) -> Option<String> {
    let scientific = format!("{number:e}");
    let (mantissa, exponent) = scientific.split_once('e')?;
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    let point = exponent.parse::<i32>().ok()? + 1;
    if point < -14 || (point > 15 && digits <= point) {
        return Some(scientific);
    }
    Some(if digits <= point { format!("{number}.0") } else { number.to_string() })
}
