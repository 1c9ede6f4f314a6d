//! SQL's operators, with their operands brought to one type.

use std::sync::Arc;

use arrow_schema::{DataType, Schema};
use datafusion_expr::Operator;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::{BinaryExpr, CaseExpr, InListExpr, IsNullExpr, LikeExpr, NotExpr};
use pipeline_core::ColumnType::{self, Boolean, Date, Decimal, Text, Time, Timestamp, TimestampTz};
use pipeline_core::LogicalType;

use crate::cast::{cast, comparable, within_precision};
use crate::functions::{json, text};
use crate::kernel::per_row;
use crate::term::{Bound, Term, unsupported};
use crate::{SqlError, Zone};

fn binary(left: &Term, operator: Operator, right: &Term) -> Arc<dyn PhysicalExpr> {
    Arc::new(BinaryExpr::new(left.expr.clone(), operator, right.expr.clone()).with_fail_on_overflow(true))
}

/// Casts all to the type that holds them all. A string constant takes the type of a date or a time beside it.
fn unify(terms: Vec<Term>, zone: Zone) -> Result<(Vec<Term>, Option<ColumnType>), SqlError> {
    let has_time = terms.iter().any(|term| term.is(|ty| matches!(ty, Date | Time | Timestamp | TimestampTz)));
    let decimal = terms.iter().filter_map(|term| term.ty.as_ref()).find(|ty| matches!(ty, Decimal { .. }));
    // Such a constant needs no wider type, which spares the column a cast.
    let fits_decimal = |term: &Term| {
        term.constant().is_some()
            && term.is(ColumnType::is_integer)
            && decimal.is_some_and(|ty| cast(term.clone(), ty, zone).is_ok())
    };
    let mut common: Option<ColumnType> = None;
    for term in terms.iter().filter(|term| !((has_time && term.constant_text().is_some()) || fits_decimal(term))) {
        common = match (common, &term.ty) {
            (Some(common), Some(ty)) => Some(common.widened(ty).ok_or_else(|| mismatch(&common, ty))?),
            (common, ty) => common.or(ty.clone()),
        };
    }
    // Cutting a constant to its date would change what it is compared as.
    if common == Some(Date) && terms.iter().any(|term| term.constant_text().is_some_and(|text| text.trim().len() > 10))
    {
        common = Some(Timestamp);
    }
    let target = common.clone().unwrap_or(Text);
    Ok((terms.into_iter().map(|term| cast(term, &target, zone)).collect::<Result<_, _>>()?, common))
}

fn mismatch(a: &ColumnType, b: &ColumnType) -> SqlError {
    let fix = match (a, b) {
        (Boolean, _) | (_, Boolean) => "compare a BOOLEAN with TRUE or FALSE",
        _ => "give both one type: a string in single quotes, a number without, or CAST(value AS type)",
    };
    SqlError::new(format!("{a} does not go with {b}:"), fix)
}

fn unify_to_compare(terms: Vec<Term>, zone: Zone) -> Result<Vec<Term>, SqlError> {
    let has_padding = terms.iter().any(Term::is_padded);
    match unify(terms.into_iter().map(Term::compared).collect(), zone)? {
        (terms, Some(Text)) if has_padding => terms.into_iter().map(text::without_padding).collect(),
        (_, Some(ColumnType::Array(_))) => {
            Err(SqlError::new("arrays cannot be compared:", "compare an element, such as tags[1]"))
        }
        (terms, _) => terms.into_iter().map(comparable).collect(),
    }
}

pub fn compare(left: Term, operator: Operator, right: Term, zone: Zone) -> Bound {
    let terms = unify_to_compare(vec![left, right], zone)?;
    Term::derive(binary(&terms[0], operator, &terms[1]), Boolean, &[&terms[0], &terms[1]])
}

/// The first term is sought among the others.
pub fn is_in(terms: Vec<Term>, inputs: &Schema, zone: Zone) -> Bound {
    let terms = unify_to_compare(terms, zone)?;
    let list = terms[1..].iter().map(|term| term.expr.clone()).collect();
    let expr = InListExpr::try_new(terms[0].expr.clone(), list, false, inputs).map_err(unsupported)?;
    Term::derive(Arc::new(expr), Boolean, &terms.iter().collect::<Vec<_>>())
}

pub fn logical(left: Term, operator: Operator, right: Term) -> Bound {
    let left = left.condition()?;
    let right = right.condition()?;
    Term::derive(binary(&left, operator, &right), Boolean, &[&left, &right])
}

pub fn not(term: Term) -> Bound {
    let term = term.condition()?;
    Term::derive(Arc::new(NotExpr::new(term.expr.clone())), Boolean, &[&term])
}

pub fn is_null(term: Term) -> Bound {
    let term = term.or_type(&Text)?;
    Term::derive(Arc::new(IsNullExpr::new(term.expr.clone())), Boolean, &[&term]).map(never_null)
}

pub fn never_null(mut term: Term) -> Term {
    term.reads_nulls = false;
    term
}

pub fn like(text: Term, pattern: Term, escape: Option<char>) -> Bound {
    // Arrow always takes a backslash for the escape character. In SQL there is none unless it is named.
    let pattern = per_row(&[pattern.expect(&Text)?], Text, move |row, out| {
        let mut characters = row.text(0).chars();
        let mut written = String::new();
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    written.extend(['\\', characters.next().ok_or("the pattern ends in its escape")?])
                }
                '\\' => written.push_str(r"\\"),
                _ => written.push(character),
            }
        }
        out.push_bytes(written)
    })?;
    let text = text.expect(&Text)?.compared();
    Term::derive(
        Arc::new(LikeExpr::new(false, false, text.expr.clone(), pattern.expr.clone())),
        Boolean,
        &[&text, &pattern],
    )
}

pub fn concatenate(left: Term, right: Term, zone: Zone) -> Bound {
    let left = cast(left, &Text, zone)?;
    let right = cast(right, &Text, zone)?;
    Term::derive(binary(&left, Operator::StringConcat, &right), Text, &[&left, &right])
}

pub fn arithmetic(left: Term, operator: Operator, right: Term, zone: Zone, inputs: &Schema) -> Bound {
    if let Some(wrong) = [&left, &right].into_iter().find(|term| term.is(|ty| !ty.is_number())) {
        return Err(wrong.wrong_type("a number"));
    }
    let Some(common) = left.ty.as_ref().zip(right.ty.as_ref()).and_then(|(left, right)| left.widened(right)) else {
        return Ok(Term::unknown());
    };
    let operand = |term: Term| match (&common, term.ty.as_ref().and_then(ColumnType::digits)) {
        // Each keeps its own scale, from which that of the result follows.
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

/// A result is evaluated only for the rows that take it.
pub fn case(conditions: Vec<Term>, mut results: Vec<Term>, otherwise: Term, zone: Zone) -> Bound {
    results.push(otherwise);
    let is_variant = results.iter().all(|result| result.is_variant || result.ty.is_none());
    let results = results.into_iter().map(|result| if is_variant { json::as_text(result) } else { result });
    let conditions: Vec<Term> = conditions.into_iter().map(Term::condition).collect::<Result<_, _>>()?;
    let (results, Some(ty)) = unify(results.collect(), zone)? else { return Ok(Term::unknown()) };
    let branches = conditions.iter().zip(&results).map(|(when, then)| (when.expr.clone(), then.expr.clone())).collect();
    let expr = CaseExpr::try_new(None, branches, results.last().map(|last| last.expr.clone())).map_err(unsupported)?;
    let mut term = Term::derive(Arc::new(expr), ty, &conditions.iter().chain(&results).collect::<Vec<_>>())?;
    (term.is_variant, term.reads_nulls) = (is_variant, results.iter().any(|result| result.reads_nulls));
    let mut variable = results.iter().filter(|result| result.constant().is_none());
    let first = variable.next().and_then(|result| result.comparison.clone());
    term.comparison = match first {
        _ if variable.clone().all(|result| result.comparison == first) => first,
        Some(LogicalType::Padded(_)) if variable.all(Term::is_padded) => Some(LogicalType::Padded(None)),
        _ => None,
    };
    Ok(term)
}

pub fn coalesce(mut terms: Vec<Term>, zone: Zone) -> Bound {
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
