//! A message of our own, which takes the place of a row that is too large to keep.
//!
//! The receiver does not know which tables are captured. So it drops such a row as it arrives, and leaves it to the
//! source whether that is an error.

use bytes::{BufMut, Bytes, BytesMut};

/// The message's tag, which the server never uses.
pub const TAG: u8 = b'!';

/// The message has three numbers of four bytes each: this length, the table's oid and the row's size.
const LENGTH: u32 = 12;
/// In a row's message, the table's oid follows the header, the message's kind, two positions, a time and the row's kind.
const TABLE_OID_OFFSET: usize = 31;

pub struct OversizedRow {
    pub table_oid: u32,
    pub bytes: usize,
}

impl OversizedRow {
    /// Describes a row from the first bytes of its message. Returns `None` until enough of them have arrived.
    pub(super) fn of_message(start: &[u8], bytes: usize) -> Option<Self> {
        let table_oid = start.get(TABLE_OID_OFFSET..)?.first_chunk()?;
        Some(Self { table_oid: u32::from_be_bytes(*table_oid), bytes })
    }

    pub(super) fn to_frame(&self) -> Bytes {
        let mut frame = BytesMut::new();
        frame.put_u8(TAG);
        frame.put_u32(LENGTH);
        frame.put_u32(self.table_oid);
        frame.put_u32(self.bytes as u32);
        frame.freeze()
    }

    /// Parses the body of a message that has [`TAG`].
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (table_oid, rest) = body.split_first_chunk()?;
        let bytes = rest.first_chunk()?;
        Some(Self { table_oid: u32::from_be_bytes(*table_oid), bytes: u32::from_be_bytes(*bytes) as usize })
    }
}
