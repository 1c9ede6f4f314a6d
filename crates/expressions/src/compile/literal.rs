//! Gives constants their types.

use datafusion_common::ScalarValue;
use pipeline_core::ColumnType;
use pipeline_core::number::parse_scaled;
use sqlparser::ast::Value;

use crate::error::SqlError;
use crate::eval::term::{Term, TermResult};

pub fn literal(value: &Value) -> TermResult {
    match value {
        Value::Null => Ok(Term::null()),
        Value::Boolean(value) => Ok(Term::literal(*value, ColumnType::Boolean)),
        Value::SingleQuotedString(text) => Ok(Term::text(text)),
        Value::Number(digits, _) => number_literal(digits),
        _ => Err(SqlError::unsupported_form()),
    }
}

/// A number is an integer if it fits one, a DOUBLE if it has an exponent, and a DECIMAL otherwise.
pub fn number_literal(text: &str) -> TermResult {
    if let Ok(integer) = text.parse() {
        return Ok(Term::integer(integer));
    }
    let term = if text.contains(['e', 'E']) { double(text) } else { decimal(text) };
    term.ok_or_else(|| SqlError::new("this number is too long:", "use up to 38 digits"))
}

fn double(text: &str) -> Option<Term> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    Some(Term::literal(number, ColumnType::Float64))
}

fn decimal(text: &str) -> Option<Term> {
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    let scale = u8::try_from(fraction.len()).ok().filter(|scale| *scale <= 38)?;
    let unscaled = parse_scaled(text, scale)?.unscaled;
    let digits = unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
    let precision = digits.max(scale);

    let value = ScalarValue::Decimal128(Some(unscaled), precision, scale as i8);
    Some(Term::literal(value, ColumnType::Decimal { precision, scale }))
}
