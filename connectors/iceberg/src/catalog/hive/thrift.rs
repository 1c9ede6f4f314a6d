//! Thrift's binary protocol, without a schema. A struct keeps every field that it was read with, so a table that is
//! read, changed and sent back loses nothing that a later Hive has added.

use std::collections::BTreeMap;

const STOP: u8 = 0;
const BOOL: u8 = 2;
const BYTE: u8 = 3;
const DOUBLE: u8 = 4;
const I16: u8 = 6;
const I32: u8 = 8;
const I64: u8 = 10;
const TEXT: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

/// A message starts with the protocol's version, and then says whether it is a call, a reply or a failure.
const CALL_START: [u8; 4] = [0x80, 1, 0, 1];
const REPLY_START: [u8; 4] = [0x80, 1, 0, 2];
const FAILURE_START: [u8; 4] = [0x80, 1, 0, 3];
const MOST_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    /// A boolean, an integer, or the bits of a double.
    Number {
        kind: u8,
        bits: u64,
    },
    Text(Vec<u8>),
    Struct(Struct),
    /// A list or a set.
    List {
        kind: u8,
        item_kind: u8,
        items: Vec<Value>,
    },
    Map {
        key_kind: u8,
        value_kind: u8,
        pairs: Vec<(Value, Value)>,
    },
}

/// The fields of a struct by their numbers. A field that has another type than the one asked for reads as absent.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Struct(BTreeMap<i16, Value>);

pub enum Message {
    /// Field 0 is what the call returns. Any other is one of the exceptions that it declares.
    Reply(Struct),
    /// The server has failed in a way that the call does not declare. Field 1 is a message, and field 2 a kind.
    Failure(Struct),
}

#[derive(Debug, PartialEq)]
pub enum DecodeError {
    /// More bytes are to come.
    Incomplete,
    Invalid,
}

impl Value {
    pub fn flag(value: bool) -> Self {
        Self::Number { kind: BOOL, bits: u64::from(value) }
    }

    pub fn short(value: i16) -> Self {
        Self::Number { kind: I16, bits: u64::from(value as u16) }
    }

    pub fn int(value: i32) -> Self {
        Self::Number { kind: I32, bits: u64::from(value as u32) }
    }

    pub fn long(value: i64) -> Self {
        Self::Number { kind: I64, bits: value as u64 }
    }

    pub fn text(value: &str) -> Self {
        Self::Text(value.as_bytes().to_vec())
    }

    pub fn structs(items: Vec<Struct>) -> Self {
        Self::List { kind: LIST, item_kind: STRUCT, items: items.into_iter().map(Self::Struct).collect() }
    }

    pub fn text_map(map: &BTreeMap<String, String>) -> Self {
        let pairs = map.iter().map(|(key, value)| (Self::text(key), Self::text(value))).collect();
        Self::Map { key_kind: TEXT, value_kind: TEXT, pairs }
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(bytes) => std::str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn as_struct(&self) -> Option<&Struct> {
        match self {
            Self::Struct(fields) => Some(fields),
            _ => None,
        }
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Number { kind, .. } | Self::List { kind, .. } => *kind,
            Self::Text(_) => TEXT,
            Self::Struct(_) => STRUCT,
            Self::Map { .. } => MAP,
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Number { kind, bits } => {
                out.extend_from_slice(&bits.to_be_bytes()[8 - number_bytes(*kind).unwrap_or(8)..]);
            }
            Self::Text(bytes) => {
                encode_length(bytes.len(), out);
                out.extend_from_slice(bytes);
            }
            Self::Struct(fields) => fields.encode(out),
            Self::List { item_kind, items, .. } => {
                out.push(*item_kind);
                encode_length(items.len(), out);
                for item in items {
                    item.encode(out);
                }
            }
            Self::Map { key_kind, value_kind, pairs } => {
                out.extend_from_slice(&[*key_kind, *value_kind]);
                encode_length(pairs.len(), out);
                for (key, value) in pairs {
                    key.encode(out);
                    value.encode(out);
                }
            }
        }
    }
}

impl Struct {
    pub fn of<const N: usize>(fields: [(i16, Value); N]) -> Self {
        Self(BTreeMap::from(fields))
    }

    pub fn with(mut self, field: i16, value: Value) -> Self {
        self.0.insert(field, value);
        self
    }

    pub fn text(&self, field: i16) -> Option<&str> {
        self.0.get(&field)?.as_text()
    }

    pub fn child(&self, field: i16) -> Option<&Struct> {
        self.0.get(&field)?.as_struct()
    }

    pub fn integer(&self, field: i16) -> Option<i64> {
        match self.0.get(&field)? {
            Value::Number { kind: I32, bits } => Some(i64::from(*bits as i32)),
            Value::Number { kind: I64, bits } => Some(*bits as i64),
            _ => None,
        }
    }

    pub fn items(&self, field: i16) -> &[Value] {
        match self.0.get(&field) {
            Some(Value::List { items, .. }) => items.as_slice(),
            _ => &[],
        }
    }

    pub fn text_map(&self, field: i16) -> BTreeMap<String, String> {
        let mut map = BTreeMap::new();
        if let Some(Value::Map { pairs, .. }) = self.0.get(&field) {
            for (key, value) in pairs {
                if let (Some(key), Some(value)) = (key.as_text(), value.as_text()) {
                    map.insert(key.to_owned(), value.to_owned());
                }
            }
        }
        map
    }

    /// The number and the fields of the exception that a reply holds.
    pub fn exception(&self) -> Option<(i16, &Struct)> {
        let (field, value) = self.0.range(1_i16..).next()?;
        Some((*field, value.as_struct()?))
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for (field, value) in &self.0 {
            out.push(value.kind());
            out.extend_from_slice(&field.to_be_bytes());
            value.encode(out);
        }
        out.push(STOP);
    }
}

fn number_bytes(kind: u8) -> Option<usize> {
    match kind {
        BOOL | BYTE => Some(1),
        I16 => Some(2),
        I32 => Some(4),
        I64 | DOUBLE => Some(8),
        _ => None,
    }
}

fn encode_length(length: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(&(length as u32).to_be_bytes());
}

/// A connection carries one call at a time, so every call has the sequence number 0.
pub fn encode_call(method: &str, arguments: &Struct) -> Vec<u8> {
    let mut out = CALL_START.to_vec();
    Value::text(method).encode(&mut out);
    Value::int(0).encode(&mut out);
    arguments.encode(&mut out);
    out
}

/// A message has no length before it, so only decoding tells whether all of it has come.
pub fn decode_message(bytes: &[u8]) -> Result<Message, DecodeError> {
    let mut decoder = Decoder { rest: bytes };
    let start = decoder.take(4)?;
    let is_reply = start == REPLY_START.as_slice();
    if !is_reply && start != FAILURE_START.as_slice() {
        return Err(DecodeError::Invalid);
    }

    let _method = decoder.value(TEXT, 0)?;
    let _sequence_number = decoder.value(I32, 0)?;
    let fields = decoder.fields(0)?;
    Ok(if is_reply { Message::Reply(fields) } else { Message::Failure(fields) })
}

struct Decoder<'a> {
    rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8], DecodeError> {
        let (taken, rest) = self.rest.split_at_checked(count).ok_or(DecodeError::Incomplete)?;
        self.rest = rest;
        Ok(taken)
    }

    fn number(&mut self, bytes: usize) -> Result<u64, DecodeError> {
        Ok(self.take(bytes)?.iter().fold(0_u64, |bits, byte| (bits << 8) | u64::from(*byte)))
    }

    fn kind(&mut self) -> Result<u8, DecodeError> {
        Ok(self.number(1)? as u8)
    }

    fn length(&mut self) -> Result<usize, DecodeError> {
        usize::try_from(self.number(4)? as i32).map_err(|_| DecodeError::Invalid)
    }

    fn fields(&mut self, depth: usize) -> Result<Struct, DecodeError> {
        let mut fields = BTreeMap::new();
        loop {
            let kind = self.kind()?;
            if kind == STOP {
                return Ok(Struct(fields));
            }
            let field = self.number(2)? as i16;
            fields.insert(field, self.value(kind, depth + 1)?);
        }
    }

    fn value(&mut self, kind: u8, depth: usize) -> Result<Value, DecodeError> {
        if depth > MOST_DEPTH {
            return Err(DecodeError::Invalid);
        }
        match kind {
            TEXT => {
                let length = self.length()?;
                Ok(Value::Text(self.take(length)?.to_vec()))
            }
            STRUCT => self.fields(depth).map(Value::Struct),
            LIST | SET => {
                let item_kind = self.kind()?;
                let mut items = Vec::new();
                for _ in 0..self.length()? {
                    items.push(self.value(item_kind, depth + 1)?);
                }
                Ok(Value::List { kind, item_kind, items })
            }
            MAP => {
                let key_kind = self.kind()?;
                let value_kind = self.kind()?;
                let mut pairs = Vec::new();
                for _ in 0..self.length()? {
                    let key = self.value(key_kind, depth + 1)?;
                    pairs.push((key, self.value(value_kind, depth + 1)?));
                }
                Ok(Value::Map { key_kind, value_kind, pairs })
            }
            _ => {
                let bytes = number_bytes(kind).ok_or(DecodeError::Invalid)?;
                Ok(Value::Number { kind, bits: self.number(bytes)? })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn as_reply(fields: &Struct) -> Vec<u8> {
        let mut bytes = encode_call("m", fields);
        bytes[..4].copy_from_slice(&REPLY_START);
        bytes
    }

    #[test]
    fn a_call_has_the_bytes_of_the_binary_protocol() {
        let arguments = Struct::of([(1, Value::text("a")), (3, Value::short(-1))]);
        let expected: &[u8] = b"\x80\x01\0\x01\0\0\0\x01m\0\0\0\0\x0b\0\x01\0\0\0\x01a\x06\0\x03\xff\xff\0";
        assert_eq!(encode_call("m", &arguments), expected);
    }

    #[test]
    fn a_reply_is_incomplete_until_its_last_byte_and_then_reads_as_it_was_written() {
        let map = BTreeMap::from([("key".to_owned(), "é".to_owned())]);
        let item = Struct::of([(1, Value::int(-5)), (2, Value::long(-6)), (3, Value::flag(true))]);
        let fields = Struct::of([(0, Value::structs(vec![item.clone()])), (9, Value::text_map(&map))]);
        let bytes = as_reply(&fields);

        for length in 0..bytes.len() {
            assert_eq!(decode_message(&bytes[..length]).err(), Some(DecodeError::Incomplete));
        }
        assert!(matches!(decode_message(&bytes), Ok(Message::Reply(read)) if read == fields));
        assert_eq!((item.integer(1), item.integer(2)), (Some(-5), Some(-6)));
    }

    #[test]
    fn another_protocol_and_endless_nesting_are_invalid() {
        assert_eq!(decode_message(b"HTTP/1.1 400").err(), Some(DecodeError::Invalid));
        let nested = (0..100).fold(Struct::default(), |inner, _| Struct::of([(1, Value::Struct(inner))]));
        assert_eq!(decode_message(&as_reply(&nested)).err(), Some(DecodeError::Invalid));
    }
}
