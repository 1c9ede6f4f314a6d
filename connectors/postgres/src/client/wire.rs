//! The framing of PostgreSQL's wire protocol. Each message is a tag byte, a length and a body.

use pipeline_api::{Code, Error, Result};

/// The bytes of a message's length, which counts them too but does not count the tag.
const LENGTH_BYTES: usize = 4;
pub const HEADER_BYTES: usize = 1 + LENGTH_BYTES;

// These are the tags of the server's messages that we look at.
pub const COMMAND_COMPLETE: u8 = b'C';
pub const COPY_BOTH_RESPONSE: u8 = b'W';
pub const COPY_DATA: u8 = b'd';
pub const COPY_DONE: u8 = b'c';
pub const DATA_ROW: u8 = b'D';
pub const ERROR_RESPONSE: u8 = b'E';
pub const READY_FOR_QUERY: u8 = b'Z';

/// One whole message, and the bytes that follow it.
pub struct Frame<'a> {
    pub tag: u8,
    pub body: &'a [u8],
    pub rest: &'a [u8],
}

/// Splits the first message off `bytes`, if all of it has arrived.
pub fn split_frame(bytes: &[u8]) -> Option<Frame<'_>> {
    let ([tag, length @ ..], rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let body_length = (u32::from_be_bytes(*length) as usize).saturating_sub(LENGTH_BYTES);
    let (body, rest) = rest.split_at_checked(body_length)?;
    Some(Frame { tag: *tag, body, rest })
}

/// The length of the first message in `bytes`, with its header, once that header has arrived.
pub fn frame_length(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = bytes.first_chunk::<HEADER_BYTES>()?;
    Some(u32::from_be_bytes(*length) as usize + 1)
}

/// The values in the body of a [`DATA_ROW`] message, with `None` for NULL.
pub fn row_values(body: &[u8]) -> impl Iterator<Item = Result<Option<&[u8]>>> {
    // The first two bytes count the values.
    let mut rest = body.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        rest = after;
        // A negative length stands for NULL.
        let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else { return Some(Ok(None)) };
        match rest.split_off(..length) {
            Some(value) => Some(Ok(Some(value))),
            None => Some(Err(Error::new(Code::Unreachable, "PostgreSQL sent a damaged row"))),
        }
    })
}
