//! Functions of numbers.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int16Type;
use datafusion_expr::{Operator, ScalarUDF};
use datafusion_functions::math;
use pipeline_core::ColumnType::{self, Decimal, Float64, Int16, Text};
use pipeline_core::number::parse_scaled;

use super::arguments::constant_integer;
use super::context::Context;
use crate::error::SqlError;
use crate::eval::cast::{cast, within_precision};
use crate::eval::failure::OVERFLOW;
use crate::eval::kernel::{per_column, per_row};
use crate::eval::operators;
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;

/// An argument that is known to be a number.
struct Number {
    term: Term,
    ty: ColumnType,
}

/// Returns `None` for an argument that has no type.
fn expect_number(argument: &Term) -> Result<Option<Number>, SqlError> {
    match &argument.ty {
        Some(ty) if ty.is_number() => Ok(Some(Number { term: within_precision(argument.clone())?, ty: ty.clone() })),
        Some(_) => Err(argument.wrong_type("a number")),
        None => Ok(None),
    }
}

pub fn abs(_: &mut Context, terms: Vec<Term>) -> TermResult {
    match expect_number(&terms[0])? {
        Some(Number { term, ty }) => Term::call(math::abs(), &[term], ty),
        None => Ok(Term::unknown()),
    }
}

pub fn modulo(context: &mut Context, terms: Vec<Term>) -> TermResult {
    operators::arithmetic(terms[0].clone(), Operator::Modulo, terms[1].clone(), context.zone, &context.inputs)
}

/// Calls a function such as SQRT, which takes any numbers and gives a DOUBLE.
pub fn of_doubles(function: Arc<ScalarUDF>, terms: Vec<Term>) -> TermResult {
    let as_double = |term: Term| match expect_number(&term)? {
        Some(number) => cast(number.term, &Float64, Zone::UTC),
        None => term.or_type(&Float64),
    };
    Term::call(function, &terms.into_iter().map(as_double).collect::<Result<Vec<_>, _>>()?, Float64)
}

pub fn ceil(_: &mut Context, terms: Vec<Term>) -> TermResult {
    drop_fraction(&terms[0], math::ceil(), |number, unit| -(-number).div_euclid(unit))
}

pub fn floor(_: &mut Context, terms: Vec<Term>) -> TermResult {
    drop_fraction(&terms[0], math::floor(), i128::div_euclid)
}

/// Applies `of_float` to a float. The digits of a decimal are divided by a power of ten with `divide`.
fn drop_fraction(argument: &Term, of_float: Arc<ScalarUDF>, divide: fn(i128, i128) -> i128) -> TermResult {
    match expect_number(argument)? {
        Some(Number { term, ty }) if ty.is_float() => Term::call(of_float, &[term], ty),
        Some(Number { term, ty: Decimal { precision, scale: scale @ 1.. } }) => {
            let precision = precision - scale + 1;
            let unit = 10i128.pow(scale.into());
            per_row(&[term], Decimal { precision, scale: 0 }, move |row, out| {
                out.push_decimal(divide(row.unscaled(0), unit), precision)
            })
        }
        _ => Ok(argument.clone()),
    }
}

/// Rounds a half away from zero. A negative number of digits rounds to tens, hundreds and so on.
pub fn round(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let digits = match terms.get(1) {
        Some(digits) => constant_integer(digits.clone())?.clamp(-38, 38),
        None => 0,
    };
    let Some(number) = expect_number(&terms[0])? else { return Ok(Term::unknown()) };
    let Some((whole_digits, scale)) = number.ty.digits() else { return round_float(number, digits, context.zone) };
    if digits >= scale.into() {
        return Ok(number.term);
    }

    let new_scale = digits.max(0) as u8;
    let precision = (whole_digits + 1 + new_scale).min(38);
    // A unit that overflows is larger than any number, so everything rounds to 0.
    let unit = 10i128.checked_pow((i64::from(scale) - digits) as u32);
    let trailing_zeros = 10i128.pow((-digits).max(0) as u32);
    let exact = cast(number.term, &Decimal { precision: whole_digits + scale, scale }, context.zone)?;
    let rounded = per_row(&[exact], Decimal { precision, scale: new_scale }, move |row, out| {
        let units = unit.map_or(0, |unit| divide_rounding(row.unscaled(0), unit));
        out.push_decimal(units.checked_mul(trailing_zeros).ok_or(OVERFLOW)?, precision)
    })?;
    if number.ty.is_integer() { cast(rounded, &number.ty, context.zone) } else { Ok(rounded) }
}

fn divide_rounding(number: i128, unit: i128) -> i128 {
    let rounds_away = (number % unit).abs() >= unit / 2;
    number / unit + i128::from(rounds_away) * number.signum()
}

/// Rounds a float by its decimal digits, as Flink CDC does. In binary, 1.005 is a little less and would round down.
fn round_float(number: Number, digits: i64, zone: Zone) -> TermResult {
    per_row(&[cast(number.term, &Text, zone)?], number.ty, move |row, out| {
        let text = row.text(0);
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let shifted = format!("{mantissa}e{}", exponent.parse().unwrap_or(0) + digits);
        match parse_scaled(&shifted, 0) {
            Some(shifted) => out.push_float(&format!("{}e{}", shifted.rounded, -digits)),
            // The number is not finite, or has no digit that far down.
            None => out.push_float(text),
        }
    })
}

/// Fails the rows whose SMALLINT does not fit a TINYINT, for which there is no column type.
pub fn within_tinyint(term: Term) -> TermResult {
    per_column(&[term], Int16, |arguments| {
        let numbers = arguments.array(0).as_primitive::<Int16Type>();
        let fits = numbers.iter().flatten().all(|number| i8::try_from(number).is_ok());
        if fits { Ok(arguments.array(0).clone()) } else { Err("the number does not fit TINYINT") }
    })
}
