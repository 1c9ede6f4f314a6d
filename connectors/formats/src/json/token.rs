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
    serde_json::to_writer(out, value).expect("writing a string to memory cannot fail");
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
