//! SQL's operators, with their operands brought to one type.

use std::sync::Arc;

use arrow_schema::{DataType, Schema};
use datafusion_expr::{Operator, ScalarUDF};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::{BinaryExpr, CaseExpr, InListExpr, IsNullExpr, LikeExpr, NotExpr};
use pipeline_core::ColumnType::{self, Boolean, Date, Decimal, Text, Time, Timestamp, TimestampTz};
use pipeline_core::LogicalType;

use super::cast::{cast, normalize_floats, within_precision};
use super::kernel::per_row;
use super::numbers::{is_too_wide, number_key, operand_type, order_of};
use super::term::{Term, TermResult, unsupported};
use crate::error::{Cause, SqlError};
use crate::time::Zone;

fn binary(left: &Term, operator: Operator, right: &Term) -> Arc<dyn PhysicalExpr> {
    Arc::new(BinaryExpr::new(left.expr.clone(), operator, right.expr.clone()).with_fail_on_overflow(true))
}

/// Returns the type that holds the values of all the terms, or `None` if no term has a type.
fn common_type(terms: &[Term], zone: Zone) -> Result<Option<ColumnType>, SqlError> {
    // A string constant takes the type of a date or a time beside it.
    let has_time = terms.iter().any(|term| term.is(|ty| matches!(ty, Date | Time | Timestamp | TimestampTz)));
    let is_time_constant = |term: &Term| has_time && term.constant_text().is_some();
    // An integer constant that fits a decimal beside it needs no wider type, which spares the column a cast.
    let decimal = terms.iter().filter_map(|term| term.ty.as_ref()).find(|ty| matches!(ty, Decimal { .. }));
    let fits_decimal = |term: &Term| {
        term.constant().is_some()
            && term.is(ColumnType::is_integer)
            && decimal.is_some_and(|ty| cast(term.clone(), ty, zone).is_ok())
    };

    let mut common: Option<ColumnType> = None;
    for term in terms {
        if is_time_constant(term) || fits_decimal(term) {
            continue;
        }
        common = match (common, &term.ty) {
            (Some(common), Some(ty)) => Some(operand_type(&common, ty).ok_or_else(|| mismatch(&common, ty))?),
            (common, ty) => common.or(ty.clone()),
        };
    }

    // Cutting a constant down to its date would change the result of a comparison.
    let has_time_of_day = |term: &Term| term.constant_text().is_some_and(|text| text.trim().len() > "yyyy-MM-dd".len());
    if common == Some(Date) && terms.iter().any(has_time_of_day) {
        return Ok(Some(Timestamp));
    }
    Ok(common)
}

fn cast_all(terms: Vec<Term>, ty: &ColumnType, zone: Zone) -> Result<Vec<Term>, SqlError> {
    terms.into_iter().map(|term| cast(term, ty, zone)).collect()
}

/// Casts the terms to the type that holds them all, and returns that too. Returns `None` if no term has a type.
pub fn with_common_type(terms: Vec<Term>, zone: Zone) -> Result<Option<(ColumnType, Vec<Term>)>, SqlError> {
    let Some(ty) = common_type(&terms, zone)? else { return Ok(None) };
    let terms = cast_all(terms, &ty, zone)?;
    Ok(Some((ty, terms)))
}

fn mismatch(a: &ColumnType, b: &ColumnType) -> SqlError {
    let fix = match (a, b) {
        (ColumnType::Json, _) | (_, ColumnType::Json) => "CAST the JSON to the other's type",
        (Boolean, _) | (_, Boolean) => "compare a BOOLEAN with TRUE or FALSE",
        _ => "give both one type: a string in single quotes, a number without, or CAST(value AS type)",
    };
    SqlError::new(format!("{a} does not go with {b}:"), fix)
}

/// Brings the terms to one type, and to a form in which Arrow compares them as SQL does.
fn comparable(terms: Vec<Term>, zone: Zone) -> Result<Vec<Term>, SqlError> {
    let has_padding = terms.iter().any(Term::is_padded);
    let are_numbers = are_numbers_in_text(&terms);
    let terms: Vec<Term> = terms.into_iter().map(Term::compared).collect();
    let common = common_type(&terms, zone)?;
    let terms = cast_all(terms, common.as_ref().unwrap_or(&Text), zone)?;
    match common {
        Some(Text) if are_numbers => terms.into_iter().map(number_key).collect(),
        Some(Text) if has_padding => terms.into_iter().map(without_padding).collect(),
        Some(ColumnType::Array(_)) => {
            Err(SqlError::new("arrays cannot be compared:", "compare an element, such as tags[1]"))
        }
        Some(ty) if ty.is_nested() => {
            let fix = "compare a part of it, such as buyer.id; a part of JSON needs a CAST";
            Err(SqlError::new(format!("{ty} cannot be compared:"), fix))
        }
        _ => terms.into_iter().map(normalize_floats).collect(),
    }
}

fn are_numbers_in_text(terms: &[Term]) -> bool {
    terms.iter().any(Term::is_number_in_text)
        && terms.iter().all(|term| term.is_number_in_text() || term.constant().is_some())
}

fn check_text_order(terms: &[Term]) -> Result<(), SqlError> {
    terms.iter().try_for_each(|term| SqlError::check_text_order(term.comparison.as_ref()))
}

/// Removes the trailing spaces of a text.
pub fn without_padding(term: Term) -> TermResult {
    Term::call(datafusion_functions::string::rtrim(), &[term.expect(&Text)?, Term::text(" ")], Text)
}

pub fn compare(left: Term, operator: Operator, right: Term, zone: Zone) -> TermResult {
    let operands = [left.clone(), right.clone()];
    let is_ordering = matches!(operator, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
    if is_ordering && !are_numbers_in_text(&operands) {
        check_text_order(&operands)?;
    }
    let is_by_order = !matches!(operator, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom)
        && left.ty.as_ref().zip(right.ty.as_ref()).is_some_and(|(left, right)| is_too_wide(left, right));
    let terms =
        if is_by_order { vec![order_of(operands)?, Term::integer(0)] } else { comparable(operands.into(), zone)? };
    Term::derive(binary(&terms[0], operator, &terms[1]), Boolean, &[&terms[0], &terms[1]])
}

/// Builds GREATEST or LEAST. As in Flink, any NULL makes the result NULL, where DataFusion's `function` passes over it.
pub fn extreme(function: Arc<ScalarUDF>, terms: Vec<Term>, zone: Zone) -> TermResult {
    if terms.iter().all(|term| term.ty.is_none()) {
        return Ok(Term::unknown());
    }
    check_text_order(&terms)?;
    let terms = comparable(terms, zone)?;
    let nulls = terms.iter().map(|term| is_null(term.clone())).collect::<Result<Vec<_>, _>>()?;
    let extreme = Term::call(function, &terms, terms[0].ty.clone().unwrap_or(Text))?;
    case(nulls, vec![Term::null(); terms.len()], extreme, zone)
}

/// Tests whether the first term equals one of the others.
pub fn is_in(terms: Vec<Term>, inputs: &Schema, zone: Zone) -> TermResult {
    let terms = comparable(terms, zone)?;
    let list = terms[1..].iter().map(|term| term.expr.clone()).collect();
    let expr = InListExpr::try_new(terms[0].expr.clone(), list, false, inputs).map_err(unsupported)?;
    Term::derive(Arc::new(expr), Boolean, &terms.iter().collect::<Vec<_>>())
}

pub fn logical(left: Term, operator: Operator, right: Term) -> TermResult {
    let left = left.condition()?;
    let right = right.condition()?;
    Term::derive(binary(&left, operator, &right), Boolean, &[&left, &right])
}

pub fn not(term: Term) -> TermResult {
    let term = term.condition()?;
    Term::derive(Arc::new(NotExpr::new(term.expr.clone())), Boolean, &[&term])
}

pub fn is_null(term: Term) -> TermResult {
    let term = term.or_type(&Text)?;
    Term::derive(Arc::new(IsNullExpr::new(term.expr.clone())), Boolean, &[&term]).map(never_null)
}

/// Marks a term whose result is not NULL even where its operands are.
pub fn never_null(mut term: Term) -> Term {
    term.reads_nulls = false;
    term
}

pub fn like(text: Term, pattern: Term, escape: Option<char>) -> TermResult {
    let pattern =
        per_row(&[pattern.expect(&Text)?], Text, move |row, out| out.push_bytes(arrow_pattern(row.text(0), escape)?))?;
    let text = text.expect(&Text)?.compared();
    let is_negated = false;
    let ignores_case = false;
    let expr = LikeExpr::new(is_negated, ignores_case, text.expr.clone(), pattern.expr.clone());
    Term::derive(Arc::new(expr), Boolean, &[&text, &pattern])
}

/// Rewrites a LIKE pattern for Arrow, whose escape character is always the backslash. SQL has none unless one is named.
fn arrow_pattern(pattern: &str, escape: Option<char>) -> Result<String, Cause> {
    let mut characters = pattern.chars();
    let mut rewritten = String::new();
    while let Some(character) = characters.next() {
        if Some(character) == escape {
            rewritten.push('\\');
            rewritten.push(characters.next().ok_or("the pattern ends in its escape")?);
        } else if character == '\\' {
            rewritten.push_str(r"\\");
        } else {
            rewritten.push(character);
        }
    }
    Ok(rewritten)
}

pub fn concatenate(left: Term, right: Term, zone: Zone) -> TermResult {
    let left = cast(left, &Text, zone)?;
    let right = cast(right, &Text, zone)?;
    Term::derive(binary(&left, Operator::StringConcat, &right), Text, &[&left, &right])
}

pub fn arithmetic(left: Term, operator: Operator, right: Term, zone: Zone, inputs: &Schema) -> TermResult {
    if let Some(wrong) = [&left, &right].into_iter().find(|term| term.is(|ty| !ty.is_number())) {
        return Err(wrong.wrong_type("a number"));
    }
    let Some(common) = left.ty.as_ref().zip(right.ty.as_ref()).and_then(|(left, right)| left.widened(right)) else {
        return Ok(Term::unknown());
    };
    let operand = |term: Term| match (&common, term.ty.as_ref().and_then(ColumnType::digits)) {
        // Each operand keeps its own scale, since the scale of the result follows from them.
        (Decimal { .. }, Some((whole, scale))) => {
            within_precision(cast(term, &Decimal { precision: whole + scale, scale }, zone)?)
        }
        _ => cast(term, &common, zone),
    };
    let left = operand(left)?;
    let right = operand(right)?;
    let expr = binary(&left, operator, &right);
    let ty = match expr.data_type(inputs).map_err(unsupported)? {
        DataType::Decimal128(precision, scale) => Decimal { precision, scale: scale as u8 },
        _ => common,
    };
    within_precision(Term::derive(expr, ty, &[&left, &right])?)
}

/// Builds a CASE with one result for each condition. A result is evaluated only for the rows that take it.
pub fn case(conditions: Vec<Term>, mut results: Vec<Term>, otherwise: Term, zone: Zone) -> TermResult {
    let conditions: Vec<Term> = conditions.into_iter().map(Term::condition).collect::<Result<_, _>>()?;

    results.push(otherwise);
    let is_variant = results.iter().all(|result| result.is_variant || result.ty.is_none());
    if is_variant {
        // The results pass as JSON text, which the cast below would unquote if they were marked as variants.
        for result in &mut results {
            result.is_variant = false;
        }
    }
    let Some((ty, results)) = with_common_type(results, zone)? else { return Ok(Term::unknown()) };

    let branches = conditions.iter().zip(&results).map(|(when, then)| (when.expr.clone(), then.expr.clone())).collect();
    let otherwise = results.last().map(|last| last.expr.clone());
    let expr = CaseExpr::try_new(None, branches, otherwise).map_err(unsupported)?;
    let parts: Vec<&Term> = conditions.iter().chain(&results).collect();

    let mut term = Term::derive(Arc::new(expr), ty, &parts)?;
    term.is_variant = is_variant;
    term.reads_nulls = results.iter().any(|result| result.reads_nulls);
    term.comparison = shared_comparison(&results);
    Ok(term)
}

/// Returns how the source compares the results that are not constant, if it compares them all in the same way.
fn shared_comparison(results: &[Term]) -> Option<LogicalType> {
    let variable: Vec<&Term> = results.iter().filter(|result| result.constant().is_none()).collect();
    let first = variable.first()?;
    if variable.iter().all(|result| result.comparison == first.comparison) {
        first.comparison.clone()
    } else if variable.iter().all(|result| result.is_padded()) {
        Some(LogicalType::Padded(None))
    } else {
        None
    }
}

pub fn coalesce(mut terms: Vec<Term>, zone: Zone) -> TermResult {
    let reads_nulls = terms.iter().all(|term| term.reads_nulls);
    let last = terms.pop().unwrap_or_else(Term::null);
    if terms.is_empty() {
        return Ok(last);
    }
    let conditions = terms.iter().map(|term| not(is_null(term.clone())?)).collect::<Result<_, _>>()?;
    let mut term = case(conditions, terms, last, zone)?;
    term.reads_nulls = reads_nulls;
    Ok(term)
}
