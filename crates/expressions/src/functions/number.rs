use arrow_array::cast::AsArray;
use arrow_array::types::Int16Type;
use datafusion_functions::math;
use pipeline_core::ColumnType::{self, Decimal, Int16, Text};
use pipeline_core::number::parse_scaled;

use super::constant_integer;
use crate::SqlError;
use crate::bind::Binder;
use crate::cast::{cast, within_precision};
use crate::kernel::{OVERFLOW, per_column, per_row};
use crate::term::{Bound, Term};

/// The first argument and its type, if it has one.
fn number(terms: &[Term]) -> Result<Option<(Term, ColumnType)>, SqlError> {
    match &terms[0].ty {
        Some(ty) if ty.is_number() => Ok(Some((within_precision(terms[0].clone())?, ty.clone()))),
        Some(_) => Err(terms[0].wrong_type("a number")),
        None => Ok(None),
    }
}

pub fn abs(_: &mut Binder, terms: Vec<Term>) -> Bound {
    number(&terms)?.map_or(Ok(Term::unknown()), |(term, ty)| Term::call(math::abs(), &[term], ty))
}

pub fn ceil(_: &mut Binder, terms: Vec<Term>) -> Bound {
    match number(&terms)? {
        Some((term, ty)) if ty.is_float() => Term::call(math::ceil(), &[term], ty),
        _ => to_whole(&terms, |number, unit| -(-number).div_euclid(unit)),
    }
}

pub fn floor(_: &mut Binder, terms: Vec<Term>) -> Bound {
    match number(&terms)? {
        Some((term, ty)) if ty.is_float() => Term::call(math::floor(), &[term], ty),
        _ => to_whole(&terms, i128::div_euclid),
    }
}

fn to_whole(terms: &[Term], divide: fn(i128, i128) -> i128) -> Bound {
    let Some((term, Decimal { precision, scale: scale @ 1.. })) = number(terms)? else { return Ok(terms[0].clone()) };
    let precision = precision - scale + 1;
    let unit = 10i128.pow(scale.into());
    per_row(&[term], Decimal { precision, scale: 0 }, move |row, out| {
        out.push_decimal(divide(row.unscaled(0), unit), precision)
    })
}

/// Half away from zero.
pub fn round(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let digits = terms.get(1).cloned().map_or(Ok(0), constant_integer)?.clamp(-38, 38);
    let zone = binder.scope.zone;
    let Some((term, ty)) = number(&terms)? else { return Ok(Term::unknown()) };
    let Some((whole, scale)) = ty.digits() else {
        // By its digits, as Flink CDC does: in binary, 1.005 is a little less.
        return per_row(&[cast(term, &Text, zone)?], ty, move |row, out| {
            let (mantissa, exponent) = row.text(0).split_once('e').unwrap_or((row.text(0), "0"));
            match parse_scaled(&format!("{mantissa}e{}", exponent.parse().unwrap_or(0) + digits), 0) {
                Some(number) => out.push_float(&format!("{}e{}", number.rounded, -digits)),
                // It is not finite, or has no digit that far down.
                None => out.push_float(row.text(0)),
            }
        });
    };
    if digits >= scale.into() {
        return Ok(term);
    }
    let kept = digits.max(0) as u8;
    let precision = (whole + 1 + kept).min(38);
    let unit = 10i128.checked_pow((i64::from(scale) - digits) as u32);
    let restored = 10i128.pow((-digits).max(0) as u32);
    let exact = cast(term, &Decimal { precision: whole + scale, scale }, zone)?;
    let rounded = per_row(&[exact], Decimal { precision, scale: kept }, move |row, out| {
        let number = row.unscaled(0);
        let units =
            unit.map_or(0, |unit| number / unit + i128::from((number % unit).abs() >= unit / 2) * number.signum());
        out.push_decimal(units.checked_mul(restored).ok_or(OVERFLOW)?, precision)
    })?;
    if ty.is_integer() { cast(rounded, &ty, zone) } else { Ok(rounded) }
}

/// A TINYINT is kept as a SMALLINT.
pub fn tiny(term: Term) -> Bound {
    per_column(&[term], Int16, |arguments| {
        let fits =
            arguments.array(0).as_primitive::<Int16Type>().iter().flatten().all(|number| i8::try_from(number).is_ok());
        if fits { Ok(arguments.array(0).clone()) } else { Err("the number does not fit TINYINT") }
    })
}
