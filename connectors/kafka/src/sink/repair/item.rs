//! What waits in an origin's queue, and how a journal holds it.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, put_sized};
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::sink::buffer::{BufferedRecord, KeyValue, RecordBuffer};
use crate::sink::encoder::{Extras, RowHeader};

/// In a journal, an item is its kind as JSON, and then its records. Each part comes after its length.
pub struct Item {
    pub kind: Kind,
    pub records: RecordBuffer,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The records are of logged changes.
    Changes,
    /// The records are of rows that a snapshot has read, with these columns.
    Reads { columns: Vec<String> },
    /// A repair starts, in place of any that is under way.
    Start(Box<Job>),
    /// The repair has had all its rows.
    End,
    /// The repair is cut short, and removes no row.
    Cancel,
    /// Each partition is to get a record for a TRUNCATE at this time. That ends any repair too.
    TruncateRecord { time: i64 },
}

impl Item {
    pub fn notice(kind: Kind) -> Self {
        Self { kind, records: RecordBuffer::default() }
    }

    /// Whether the item concerns rows beyond those of the repair before it.
    pub fn is_new_start(&self) -> bool {
        matches!(self.kind, Kind::Start(_) | Kind::TruncateRecord { .. })
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(self.records.bytes());
        put_sized(&mut out, &serde_json::to_vec(&self.kind)?);
        for BufferedRecord { data, extras } in self.records.records() {
            put_optional(&mut out, data.key);
            put_optional(&mut out, data.value);
            let headers = extras.map_or(&[][..], |extras| &extras.headers);
            out.extend((headers.len() as u32).to_be_bytes());
            for header in headers {
                put_sized(&mut out, header.name.as_bytes());
                put_optional(&mut out, header.value.as_deref());
            }
        }
        Ok(out)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut bytes = Cursor::new(bytes);
        let mut item = Self::notice(serde_json::from_slice(bytes.sized())?);
        while !bytes.is_empty() {
            let data = KeyValue { key: take_optional(&mut bytes), value: take_optional(&mut bytes) };
            let mut headers = Vec::new();
            for _ in 0..u32::from_be_bytes(bytes.array()) {
                let name = String::from_utf8_lossy(bytes.sized()).into_owned();
                headers.push(RowHeader { name, value: take_optional(&mut bytes).map(<[u8]>::to_vec) });
            }
            item.records.push(data, (!headers.is_empty()).then_some(Extras { topic: None, headers }));
        }
        Ok(item)
    }
}

fn put_optional(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    out.push(bytes.is_some().into());
    if let Some(bytes) = bytes {
        put_sized(out, bytes);
    }
}

fn take_optional<'a>(bytes: &mut Cursor<'a>) -> Option<&'a [u8]> {
    (bytes.byte() != 0).then(|| bytes.sized())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_keeps_null_apart_from_empty() {
        let mut item = Item::notice(Kind::Changes);
        let headers = vec![RowHeader { name: "trace".to_owned(), value: None }];
        item.records.push(KeyValue { key: Some(b""), value: None }, Some(Extras { topic: None, headers }));
        item.records.push(KeyValue { key: None, value: Some(b"row") }, None);

        let decoded = Item::decode(&item.encode().unwrap()).unwrap();
        let records: Vec<_> = decoded.records.records().collect();
        assert_eq!((records[0].data.key, records[0].data.value), (Some(&b""[..]), None));
        assert_eq!(records[0].extras.unwrap().headers[0].name, "trace");
        assert_eq!((records[1].data.key, records[1].data.value), (None, Some(&b"row"[..])));
    }
}
