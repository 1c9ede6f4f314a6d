//! Checks and converts the arguments of functions.

use datafusion_common::ScalarValue;
use pipeline_core::ColumnType::{Date, Int64, Text, Timestamp, TimestampTz};

use crate::error::SqlError;
use crate::eval::cast::cast;
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;

/// Accepts an integer, or a decimal with no digit after its point.
pub fn as_bigint(term: Term) -> TermResult {
    if term.is(|ty| ty.digits().is_none_or(|(_, scale)| scale > 0)) {
        return Err(term.wrong_type("a whole number"));
    }
    cast(term, &Int64, Zone::UTC)
}

/// Reads an argument that must be constant, because the type of the result depends on it.
pub fn constant_integer(term: Term) -> Result<i64, SqlError> {
    match as_bigint(term)?.constant() {
        Some(ScalarValue::Int64(Some(number))) => Ok(*number),
        _ => Err(SqlError::new("the last argument must be a constant:", "write a whole number there")),
    }
}

pub fn expect_texts(terms: Vec<Term>) -> Result<Vec<Term>, SqlError> {
    terms.into_iter().map(|term| term.expect(&Text)).collect()
}

/// Accepts a date or a timestamp. Text is cast to a timestamp.
pub fn as_date_or_timestamp(term: Term, zone: Zone) -> TermResult {
    match term.ty {
        Some(Date | Timestamp | TimestampTz) => Ok(term),
        Some(Text) | None => cast(term, &Timestamp, zone),
        Some(_) => Err(term.wrong_type("a date or a timestamp")),
    }
}
