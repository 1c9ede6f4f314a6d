//! Base64, with the standard alphabet. Padding is written, and may be missing from what is read.

use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, Engine, GeneralPurpose, GeneralPurposeConfig};
use pipeline_core::ColumnType::{self, Bytes, Text};

use super::arguments::expect_texts;
use super::context::Context;
use crate::eval::kernel::per_row;
use crate::eval::term::{Term, TermResult};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub fn to_base64(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let terms = if terms[0].is(|ty| *ty == Bytes) { terms } else { expect_texts(terms)? };
    per_row(&terms, Text, |row, out| out.push_bytes(BASE64.encode(row.bytes(0))))
}

/// `ty` is text or bytes.
pub fn from_base64(ty: ColumnType, terms: Vec<Term>) -> TermResult {
    let is_text = ty == Text;
    per_row(&expect_texts(terms)?, ty, move |row, out| {
        let bytes = BASE64.decode(row.bytes(0)).map_err(|_| "the text is not base64")?;
        if is_text && str::from_utf8(&bytes).is_err() {
            return Err("the bytes are not UTF-8, so they need FROM_BASE64_BINARY");
        }
        out.push_bytes(bytes)
    })
}
