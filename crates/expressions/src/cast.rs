//! CAST. A value that does not fit fails its row.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float32Type, Float64Type};
use arrow_cast::CastOptions;
use datafusion_physical_expr::expressions::CastExpr;
use pipeline_core::ColumnType::{
    self, Boolean, Bytes, Date, Decimal, Float32, Float64, Int64, Text, Time, Timestamp, TimestampTz,
};
use pipeline_core::calendar::{self, MICROS_PER_DAY};
use pipeline_core::number::{has_precision, parse_scaled};
use pipeline_core::special::DecimalValue;
use pipeline_core::{Values, text};

use crate::functions::json;
use crate::functions::time::{Moment, push_reading};
use crate::kernel::{Cause, OVERFLOW, per_column, per_row};
use crate::term::{Bound, Term};
use crate::{SqlError, Zone};

pub fn cast(term: Term, to: &ColumnType, zone: Zone) -> Bound {
    let term = if term.is_variant { json::scalar_text(term)? } else { term };
    let Some(from) = term.ty.clone().filter(|from| from != to) else { return term.or_type(to) };
    let target = to.clone();
    match (&from, to) {
        (Bytes, Text) | (Text, Bytes) => per_row(&[term], to.clone(), |row, out| out.push_bytes(row.bytes(0))),
        (Timestamp | TimestampTz, Text) => per_row(&[term], Text, move |row, out| {
            let mut written = Vec::new();
            text::timestamp(
                Moment::of(row, 0, zone).map_or(row.integer(0), |moment| moment.reading),
                false,
                &mut written,
            );
            written.iter_mut().find(|byte| **byte == b' ').into_iter().for_each(|gap| *gap = b'T');
            out.push_bytes(written)
        }),
        (_, Text) => per_row(&[term], Text, move |row, out| {
            let (array, index) = row.cell(0);
            out.push_bytes(text::value(&from, array, index))
        }),
        (Text, ColumnType::Array(_)) => Err(impossible(&from, to)),
        (Text, _) => per_row(&[term], to.clone(), move |row, out| parse(row.text(0).trim(), &target, zone, out)),
        (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz) | (Timestamp | TimestampTz, Time) => {
            per_row(&[term], to.clone(), move |row, out| {
                push_reading(Moment::of(row, 0, zone)?.reading, &target, zone, out)
            })
        }
        (Decimal { .. }, Boolean) => per_row(&[term], Boolean, |row, out| out.push_boolean(row.unscaled(0) != 0)),
        (Boolean, Decimal { .. }) => cast(cast(term, &Int64, zone)?, to, zone),
        // By their digits: binary arithmetic would make 1.005 a little less, and round it down.
        (Float32 | Float64, Decimal { .. }) | (Decimal { .. } | Float64, Float32) | (Decimal { .. }, Float64) => {
            cast(cast(term, &Text, zone)?, to, zone)
        }
        (a, b) if (a.is_number() || *a == Boolean) && (b.is_number() || *b == Boolean) => {
            let term = within_precision(term)?;
            let strict = CastOptions { safe: false, ..CastOptions::default() };
            within_precision(Term::derive(
                Arc::new(CastExpr::new(term.expr.clone(), to.arrow(), Some(strict))),
                to.clone(),
                &[&term],
            )?)
        }
        _ => Err(impossible(&from, to)),
    }
}

fn impossible(from: &ColumnType, to: &ColumnType) -> SqlError {
    let is_epoch = from.is_number() && matches!(to, Timestamp | TimestampTz);
    let fix = if is_epoch {
        "use TO_TIMESTAMP_LTZ(number, 3) for milliseconds, or 0 for seconds"
    } else {
        "go by way of STRING"
    };
    SqlError::new(format!("{from} cannot be cast to {to}:"), fix)
}

fn parse(text: &str, to: &ColumnType, zone: Zone, out: &mut Values) -> Result<(), Cause> {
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
            Some((reading, Some(offset))) if *to == TimestampTz => out.push_integer(reading - offset),
            Some((reading, _)) if *to == Date => out.push_integer(reading.div_euclid(MICROS_PER_DAY)),
            Some((reading, Some(offset))) => out.push_integer(zone.reading_at(reading - offset)),
            Some((reading, None)) => push_reading(reading, to, zone, out),
        },
        _ => {
            out.push_integer(parse_scaled(text, 0).and_then(|number| number.unscaled.try_into().ok()).ok_or(NO_NUMBER)?)
        }
    }
}

/// Arrow's arithmetic checks that a decimal fits 128 bits, but not its precision, and knows nothing of NaN.
pub fn within_precision(term: Term) -> Bound {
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

/// Arrow orders floats by their bits, in which -0.0 is less than 0.0 and a NaN may be the least.
pub fn comparable(term: Term) -> Bound {
    let Some(ty) = term.ty.clone().filter(ColumnType::is_float) else { return Ok(term) };
    per_column(&[term], ty, |arguments| {
        let values = arguments.array(0);
        Ok(match values.as_primitive_opt::<Float32Type>() {
            Some(floats) => Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + 0.0 })),
            None => Arc::new(
                values
                    .as_primitive::<Float64Type>()
                    .unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 }),
            ),
        })
    })
}
