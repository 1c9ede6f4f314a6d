//! Digests, in lower-case hex. A value that is neither text nor bytes is hashed as its text.

use hmac::{Hmac, KeyInit, Mac};
use pipeline_core::{ColumnType, Values};
use sha2::{Digest, Sha256};

use crate::SqlError;
use crate::bind::Binder;
use crate::cast::cast;
use crate::kernel::{Cause, per_row};
use crate::term::{Bound, Term};

fn hashable(binder: &Binder, terms: Vec<Term>) -> Result<Vec<Term>, SqlError> {
    let convert = |term: Term| match term.ty {
        Some(ColumnType::Bytes) => Ok(term),
        _ => cast(term, &ColumnType::Text, binder.scope.zone),
    };
    terms.into_iter().map(convert).collect()
}

fn push_hex(digest: &[u8], out: &mut Values) -> Result<(), Cause> {
    let buffer = out.buffer()?;
    let start = buffer.len();
    buffer.resize(start + 2 * digest.len(), 0);
    hex::encode_to_slice(digest, &mut buffer[start..]).map_err(|_| "the digest cannot be written")
}

pub fn digest<Algorithm: Digest>(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let hash: fn(&[u8], &mut Values) -> Result<(), Cause> = |bytes, out| push_hex(&Algorithm::digest(bytes), out);
    per_row(&hashable(binder, terms)?, ColumnType::Text, move |row, out| hash(row.bytes(0), out))
}

pub fn hmac_sha256(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    if terms[1].constant_text() == Some("") {
        return Err(SqlError::new("the key is empty:", "give it a long random one, as '${VARIABLE}'"));
    }
    per_row(&hashable(binder, terms)?, ColumnType::Text, |row, out| {
        let mac = Hmac::<Sha256>::new_from_slice(row.bytes(1)).map_err(|_| "the key cannot be used")?;
        push_hex(&mac.chain_update(row.bytes(0)).finalize().into_bytes(), out)
    })
}
