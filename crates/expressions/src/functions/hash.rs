//! Digests, in lower-case hex. A value that is neither text nor bytes is hashed as its text.

use hmac::{Hmac, KeyInit, Mac};
use pipeline_core::{ColumnType, Values};
use sha2::{Digest, Sha256};

use super::context::Context;
use crate::error::{Cause, SqlError};
use crate::eval::cast::cast;
use crate::eval::kernel::per_row;
use crate::eval::term::{Term, TermResult};

fn hashable(context: &Context, terms: Vec<Term>) -> Result<Vec<Term>, SqlError> {
    let convert = |term: Term| match term.ty {
        Some(ColumnType::Bytes) => Ok(term),
        _ => cast(term, &ColumnType::Text, context.zone),
    };
    terms.into_iter().map(convert).collect()
}

fn push_hex(digest: &[u8], out: &mut Values) -> Result<(), Cause> {
    let buffer = out.buffer()?;
    let start = buffer.len();
    buffer.resize(start + 2 * digest.len(), 0);
    hex::encode_to_slice(digest, &mut buffer[start..]).map_err(|_| "the digest cannot be written")
}

pub fn digest<Algorithm: Digest>(context: &mut Context, terms: Vec<Term>) -> TermResult {
    // A function pointer keeps `Algorithm`, which may not be 'static, out of the closure below.
    let hash: fn(&[u8], &mut Values) -> Result<(), Cause> = |bytes, out| push_hex(&Algorithm::digest(bytes), out);
    per_row(&hashable(context, terms)?, ColumnType::Text, move |row, out| hash(row.bytes(0), out))
}

pub fn hmac_sha256(context: &mut Context, terms: Vec<Term>) -> TermResult {
    if terms[1].constant_text() == Some("") {
        return Err(SqlError::new("the key is empty:", "give it a long random one, as '${VARIABLE}'"));
    }
    per_row(&hashable(context, terms)?, ColumnType::Text, |row, out| {
        let mac = Hmac::<Sha256>::new_from_slice(row.bytes(1)).map_err(|_| "the key cannot be used")?;
        let digest = mac.chain_update(row.bytes(0)).finalize();
        push_hex(&digest.into_bytes(), out)
    })
}
