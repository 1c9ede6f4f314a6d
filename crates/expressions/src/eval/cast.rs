//! CAST. A value that does not fit fails its row.

use std::mem::discriminant;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float32Type, Float64Type};
use arrow_cast::CastOptions;
use datafusion_physical_expr::expressions::CastExpr;
use pipeline_core::ColumnType::{
    self, Boolean, Bytes, Date, Decimal, Float32, Float64, Int64, Json, Text, Time, Timestamp, TimestampTz,
};
use pipeline_core::calendar::{self, MICROS_PER_DAY};
use pipeline_core::json::token;
use pipeline_core::number::{has_precision, parse_scaled};
use pipeline_core::special::DecimalValue;
use pipeline_core::{Values, text};
use serde_json::value::RawValue;

use super::failure::{NULL, OVERFLOW};
use super::kernel::{Row, per_column, per_row};
use super::term::{Term, TermResult};
use crate::error::{Cause, SqlError};
use crate::time::Zone;
use crate::time::local::push_local_time;

/// Casts between instants and local times take place in `zone`.
pub fn cast(term: Term, to: &ColumnType, zone: Zone) -> TermResult {
    if *to == Json {
        return to_json(term);
    }
    let is_json = term.is_variant || term.ty == Some(Json);
    let term = if is_json { per_row(&[term], Text, |row, out| push_json_as_text(row.text(0), out))? } else { term };
    let from = match &term.ty {
        Some(from) if from != to => from.clone(),
        _ => return term.or_type(to),
    };

    let target = to.clone();
    let is_numeric = |ty: &ColumnType| ty.is_number() || *ty == Boolean;
    match (&from, to) {
        (Bytes, Text) | (Text, Bytes) => per_row(&[term], target, |row, out| out.push_bytes(row.bytes(0))),
        (Timestamp | TimestampTz, Text) => {
            per_row(&[term], Text, move |row, out| out.push_bytes(timestamp_text(row, zone)))
        }
        (_, Text) => per_row(&[term], Text, move |row, out| {
            let cell = row.cell(0);
            out.push_bytes(text::value(&from, cell.array, cell.index))
        }),
        _ if from.is_nested() && discriminant(&from) == discriminant(to) => {
            per_column(&[term], to.clone(), move |arguments| {
                pipeline_core::cast::convert(arguments.array(0), &from, &target)
                    .ok_or("a part does not fit its new type")
            })
        }
        _ if to.is_nested() => Err(impossible(&from, to)),
        (Text, _) => per_row(&[term], to.clone(), move |row, out| push_parsed(row.text(0).trim(), &target, zone, out)),
        (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz) | (Timestamp | TimestampTz, Time) => {
            per_row(&[term], to.clone(), move |row, out| {
                push_local_time(row.local_time(0, zone)?.micros, &target, zone, out)
            })
        }
        (Decimal { .. }, Boolean) => per_row(&[term], Boolean, |row, out| out.push_boolean(row.unscaled(0) != 0)),
        (Boolean, Decimal { .. }) => cast(cast(term, &Int64, zone)?, to, zone),
        // These go by way of their digits, since binary arithmetic would make 1.005 a little less and round it down.
        (Float32 | Float64, Decimal { .. }) | (Decimal { .. } | Float64, Float32) | (Decimal { .. }, Float64) => {
            cast(cast(term, &Text, zone)?, to, zone)
        }
        _ if is_numeric(&from) && is_numeric(to) => cast_with_arrow(term, to),
        _ => Err(impossible(&from, to)),
    }
}

/// Text is parsed, and any other value is written as a sink would write it.
fn to_json(term: Term) -> TermResult {
    match term.ty.clone() {
        None | Some(Json) => term.or_type(&Json),
        Some(Text) => per_row(&[term], Json, |row, out| {
            let json = serde_json::from_str::<&RawValue>(row.text(0)).map_err(|_| "the text is not JSON")?;
            if json.get() == "null" {
                return Err(NULL);
            }
            out.buffer().map(|buffer| token::compact(json.get(), buffer))
        }),
        Some(from) => {
            per_column(&[term], Json, move |arguments| Ok(pipeline_core::cast::to_json(&from, arguments.array(0))))
        }
    }
}

fn cast_with_arrow(term: Term, to: &ColumnType) -> TermResult {
    let term = within_precision(term)?;
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let expr = CastExpr::new(term.expr.clone(), to.arrow(), Some(strict));
    within_precision(Term::derive(Arc::new(expr), to.clone(), &[&term])?)
}

/// Writes a timestamp with a `T` before its time. One that is out of range, such as infinity, is not moved to `zone`.
fn timestamp_text(row: Row, zone: Zone) -> Vec<u8> {
    let micros = row.local_time(0, zone).map_or(row.integer(0), |time| time.micros);
    let mut written = Vec::new();
    text::timestamp(micros, false, &mut written);
    if let Some(space) = written.iter_mut().find(|byte| **byte == b' ') {
        *space = b'T';
    }
    written
}

/// Writes a JSON string without its quotes, JSON's `null` as NULL, and any other value as it stands.
pub fn push_json_as_text(json: &str, out: &mut Values) -> Result<(), Cause> {
    if json == "null" {
        Err(NULL)
    } else if json.starts_with('"') {
        out.push_bytes(serde_json::from_str::<String>(json).map_err(|_| "a JSON string is not valid text")?)
    } else {
        out.push_bytes(json)
    }
}

fn impossible(from: &ColumnType, to: &ColumnType) -> SqlError {
    let is_epoch = from.is_number() && matches!(to, Timestamp | TimestampTz);
    let fix = if is_epoch {
        "use TO_TIMESTAMP_LTZ(number, 3) for milliseconds, or 0 for seconds"
    } else if to.is_nested() {
        "build it from its parts, with ROW, ARRAY or MAP"
    } else {
        "go by way of STRING"
    };
    SqlError::new(format!("{from} cannot be cast to {to}:"), fix)
}

fn push_parsed(text: &str, to: &ColumnType, zone: Zone, out: &mut Values) -> Result<(), Cause> {
    const NO_NUMBER: Cause = "the text is not a number that fits";
    match to {
        Boolean if text.eq_ignore_ascii_case("true") || text == "1" => out.push_boolean(true),
        Boolean if text.eq_ignore_ascii_case("false") || text == "0" => out.push_boolean(false),
        Boolean => Err("the text is neither true nor false"),
        Float32 | Float64 => out.push_float(text),
        Decimal { precision, scale } => {
            out.push_decimal(parse_scaled(text, *scale).ok_or(NO_NUMBER)?.rounded, *precision)
        }
        Time => out.push_integer(calendar::parse_time(text.as_bytes()).ok_or("the text is not a time")?),
        Date | Timestamp | TimestampTz => match calendar::parse_timestamp(text.as_bytes()) {
            None => Err("the text is not a date or a timestamp"),
            Some((local, Some(offset))) if *to == TimestampTz => out.push_integer(local - offset),
            Some((local, _)) if *to == Date => out.push_integer(local.div_euclid(MICROS_PER_DAY)),
            Some((local, Some(offset))) => out.push_integer(zone.local_time_at(local - offset)),
            Some((local, None)) => push_local_time(local, to, zone, out),
        },
        _ => {
            let number = parse_scaled(text, 0).ok_or(NO_NUMBER)?;
            out.push_integer(number.unscaled.try_into().map_err(|_| NO_NUMBER)?)
        }
    }
}

/// Fails the rows whose decimal is NaN or has more digits than its type allows.
///
/// Arrow's arithmetic checks that a decimal fits 128 bits, but not its precision, and knows nothing of NaN.
pub fn within_precision(term: Term) -> TermResult {
    let Some(ty @ Decimal { precision, .. }) = term.ty.clone() else { return Ok(term) };
    per_column(&[term], ty, move |arguments| {
        let numbers = arguments.array(0).as_primitive::<Decimal128Type>();
        match numbers.iter().flatten().find(|number| !has_precision(*number, precision)) {
            None => Ok(arguments.array(0).clone()),
            Some(cell) if DecimalValue::from_cell(cell).is_nan() => Err("a decimal is NaN"),
            Some(_) => Err(OVERFLOW),
        }
    })
}

/// Replaces -0.0 with 0.0, and every NaN with the same one. Arrow orders floats by their bits, so without this -0.0
/// would be less than 0.0, and a NaN could be the least.
pub fn normalize_floats(term: Term) -> TermResult {
    let Some(ty) = term.ty.clone().filter(ColumnType::is_float) else { return Ok(term) };
    per_column(&[term], ty, |arguments| {
        let values = arguments.array(0);
        if let Some(floats) = values.as_primitive_opt::<Float32Type>() {
            return Ok(Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + 0.0 })));
        }
        let doubles = values.as_primitive::<Float64Type>();
        Ok(Arc::new(doubles.unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 })))
    })
}
