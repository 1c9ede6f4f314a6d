//! The smallest pieces of JSON. Each function appends one to a buffer.

pub fn null(out: &mut Vec<u8>) {
    out.extend_from_slice(b"null");
}

pub fn boolean(value: bool, out: &mut Vec<u8>) {
    out.extend_from_slice(if value { b"true" } else { b"false" });
}

pub fn integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn string(value: &str, out: &mut Vec<u8>) {
    // A fold has no early exit, so the compiler can vectorise it. serde_json goes byte by byte.
    if value.bytes().fold(false, |found, byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\')) {
        serde_json::to_writer(out, value).expect("writing a string to memory cannot fail");
    } else {
        quoted(out, |out| out.extend_from_slice(value.as_bytes()));
    }
}

/// Writes `"name":`, with which a field of an object starts.
pub fn label(name: &str, out: &mut Vec<u8>) {
    string(name, out);
    out.push(b':');
}

/// Puts quotes around what `write` appends, which must need no escapes.
pub fn quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

pub fn array<T>(items: impl IntoIterator<Item = T>, out: &mut Vec<u8>, write: impl FnMut(T, &mut Vec<u8>)) {
    enclosed(*b"[]", items, out, write);
}

/// `write` appends a field with its label.
pub fn object<T>(fields: impl IntoIterator<Item = T>, out: &mut Vec<u8>, write: impl FnMut(T, &mut Vec<u8>)) {
    enclosed(*b"{}", fields, out, write);
}

fn enclosed<T>(
    [open, close]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>),
) {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out);
    }
    out.push(close);
}

/// Appends valid JSON without the white space between its tokens. Numbers keep every digit.
pub fn compact(json: &str, out: &mut Vec<u8>) {
    let kept = marked_bytes(json).filter(|(byte, is_in_string)| *is_in_string || !byte.is_ascii_whitespace());
    out.extend(kept.map(|(byte, _)| byte));
}

/// Whether valid JSON has more levels of objects and arrays than `limit`.
pub fn is_deeper_than(json: &str, limit: usize) -> bool {
    let mut depth = 0_usize;
    json.len() > 2 * limit
        && marked_bytes(json).any(|(byte, is_in_string)| {
            match byte {
                b'[' | b'{' if !is_in_string => depth += 1,
                b']' | b'}' if !is_in_string => depth = depth.saturating_sub(1),
                _ => {}
            }
            depth > limit
        })
}

/// Each byte, and whether it follows the opening quote of a string.
fn marked_bytes(json: &str) -> impl Iterator<Item = (u8, bool)> {
    let mut is_in_string = false;
    let mut is_escaped = false;
    json.bytes().map(move |byte| {
        let marked = (byte, is_in_string);
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        marked
    })
}
