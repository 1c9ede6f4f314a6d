//! Every function, by name.

mod hash;
pub mod json;
pub mod number;
pub mod text;
pub mod time;

use std::ops::RangeInclusive;

use datafusion_expr::Operator;
use pipeline_core::ColumnType;
use pipeline_options::closest;

use crate::bind::Binder;
use crate::cast::cast;
use crate::term::{Bound, Term};
use crate::{SqlError, Zone, operators};

type Build = fn(&mut Binder, Vec<Term>) -> Bound;

/// How it is written, and how many arguments it takes.
type Function = (&'static str, RangeInclusive<usize>, Build);

const ANY: usize = 100;

const FUNCTIONS: &[Function] = &[
    ("ABS(number)", 1..=1, number::abs),
    ("BTRIM(text[, characters])", 1..=2, |_, terms| text::trim(datafusion_functions::string::btrim(), terms)),
    ("CEIL(number)", 1..=1, number::ceil),
    ("CEILING(number)", 1..=1, number::ceil),
    ("CHAR_LENGTH(text)", 1..=1, text::length),
    ("COALESCE(value, ...)", 1..=ANY, |binder, terms| operators::coalesce(terms, binder.scope.zone)),
    ("CONCAT(text, ...)", 1..=ANY, text::concat),
    ("CURRENT_DATE", 0..=0, |binder, _| time::now(binder, ColumnType::Date)),
    ("CURRENT_TIME", 0..=0, |binder, _| time::now(binder, ColumnType::Time)),
    ("CURRENT_TIMESTAMP", 0..=0, |binder, _| time::now(binder, ColumnType::TimestampTz)),
    ("DATE_ADD(time, days)", 2..=2, time::date_add),
    ("DATE_FORMAT(time, pattern)", 2..=2, time::date_format),
    ("DATE_FORMAT_TZ(timestamp[, pattern], zone)", 2..=3, time::date_format_tz),
    ("FLOOR(number)", 1..=1, number::floor),
    ("FROM_UNIXTIME(seconds[, pattern])", 1..=2, time::from_unixtime),
    ("HMAC_SHA256(value, key)", 2..=2, hash::hmac_sha256),
    ("IF(condition, value, otherwise)", 3..=3, |binder, terms| {
        operators::case(vec![terms[0].clone()], vec![terms[1].clone()], terms[2].clone(), binder.scope.zone)
    }),
    ("IFNULL(value, otherwise)", 2..=2, |binder, terms| operators::coalesce(terms, binder.scope.zone)),
    ("JSON_VALUE(text, path)", 2..=2, json::json_value),
    ("LOCALTIME", 0..=0, |binder, _| time::now(binder, ColumnType::Time)),
    ("LOCALTIMESTAMP", 0..=0, |binder, _| time::now(binder, ColumnType::Timestamp)),
    ("LOWER(text)", 1..=1, |_, terms| text::change_case(datafusion_functions::string::lower(), terms)),
    ("LTRIM(text[, characters])", 1..=2, |_, terms| text::trim(datafusion_functions::string::ltrim(), terms)),
    ("MD5(value)", 1..=1, hash::digest::<md5::Md5>),
    ("NOW()", 0..=0, |binder, _| time::now(binder, ColumnType::TimestampTz)),
    ("NULLIF(value, other)", 2..=2, |binder, terms| {
        let is_equal = operators::compare(terms[0].clone(), Operator::Eq, terms[1].clone(), binder.scope.zone)?;
        operators::case(vec![is_equal], vec![Term::null()], terms[0].clone(), binder.scope.zone)
    }),
    ("PARSE_JSON(text[, allow_duplicate_keys])", 1..=2, |_, terms| json::parse_json(terms, false)),
    ("REGEXP(text, pattern)", 2..=2, text::regexp),
    ("REGEXP_REPLACE(text, pattern, replacement)", 3..=3, text::regexp_replace),
    ("REPLACE(text, old, new)", 3..=3, text::replace),
    ("ROUND(number[, digits])", 1..=2, number::round),
    ("RTRIM(text[, characters])", 1..=2, |_, terms| text::trim(datafusion_functions::string::rtrim(), terms)),
    ("SHA256(value)", 1..=1, hash::digest::<sha2::Sha256>),
    ("SUBSTR(text, start[, length])", 2..=3, text::substr),
    ("TIMESTAMPADD(unit, count, timestamp)", 3..=3, time::add),
    ("TIMESTAMPDIFF(unit, from, to)", 3..=3, time::difference),
    ("TIMESTAMP_DIFF('unit', from, to)", 3..=3, time::difference),
    ("TO_DATE(text[, pattern])", 1..=2, time::to_date),
    ("TO_TIMESTAMP(text[, pattern])", 1..=2, time::to_timestamp),
    ("TO_TIMESTAMP_LTZ(number[, precision]) or (text[, pattern[, zone]])", 1..=3, time::to_timestamp_ltz),
    ("TRY_PARSE_JSON(text[, allow_duplicate_keys])", 1..=2, |_, terms| json::parse_json(terms, true)),
    ("UNIX_TIMESTAMP([text[, pattern]])", 0..=2, time::unix_timestamp),
    ("UPPER(text)", 1..=1, |_, terms| text::change_case(datafusion_functions::string::upper(), terms)),
    ("UUID()", 0..=0, |binder, _| {
        binder.is_volatile = true;
        Term::call(datafusion_functions::string::uuid(), &[], ColumnType::Text)
    }),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().filter_map(|(usage, ..)| usage.split('(').next())
}

pub fn find(name: &str) -> Result<&'static Function, SqlError> {
    let found = names().position(|known| known.eq_ignore_ascii_case(name)).map(|index| &FUNCTIONS[index]);
    found.ok_or_else(|| {
        let listing = "docs/expressions.md lists the functions";
        let fix = closest(name, names()).map_or(listing.to_owned(), |known| format!("did you mean `{known}`?"));
        SqlError::new("unknown function", fix).about(name)
    })
}

pub fn call(binder: &mut Binder, name: &str, arguments: Vec<Term>) -> Bound {
    let (usage, counts, build) = find(name)?;
    if !counts.contains(&arguments.len()) {
        return Err(SqlError::new("the number of arguments is wrong:", format!("write {usage}")));
    }
    build(binder, arguments)
}

/// Any integer, as a BIGINT.
fn whole(term: Term) -> Bound {
    if term.is(|ty| ty.digits().is_none_or(|(_, scale)| scale > 0)) {
        return Err(term.wrong_type("a whole number"));
    }
    cast(term, &ColumnType::Int64, Zone::UTC)
}

/// An argument on which the result's type depends.
fn constant_integer(term: Term) -> Result<i64, SqlError> {
    match whole(term)?.constant() {
        Some(datafusion_common::ScalarValue::Int64(Some(number))) => Ok(*number),
        _ => Err(SqlError::new("the last argument must be a constant:", "write a whole number there")),
    }
}

fn texts(terms: Vec<Term>) -> Result<Vec<Term>, SqlError> {
    terms.into_iter().map(|term| term.expect(&ColumnType::Text)).collect()
}
