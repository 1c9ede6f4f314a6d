//! Every function, by name.

use std::ops::RangeInclusive;

use datafusion_expr::Operator;
use datafusion_functions::{core, math, string};
use pipeline_core::ColumnType;
use pipeline_options::closest;

use super::collections::{self, MapPart, Search};
use super::context::Context;
use super::extract::extract;
use super::text::Side;
use super::{constructors, encoding, hash, interval, json, number, padding, search, text, time};
use crate::error::SqlError;
use crate::eval::operators;
use crate::eval::term::{Term, TermResult};

/// Makes the term of a call. The number of arguments has been checked.
type Build = fn(&mut Context, Vec<Term>) -> TermResult;

pub struct Function {
    /// How a call is written. It starts with the function's name.
    usage: &'static str,
    argument_count: RangeInclusive<usize>,
    build: Build,
}

const fn function(usage: &'static str, argument_count: RangeInclusive<usize>, build: Build) -> Function {
    Function { usage, argument_count, build }
}

const MAX_ARGUMENTS: usize = 100;

/// The functions that only a window can call.
pub const AGGREGATES: [&str; 18] = [
    "COUNT",
    "SUM",
    "AVG",
    "MIN",
    "MAX",
    "FIRST_VALUE",
    "LAST_VALUE",
    "MIN_BY",
    "MAX_BY",
    "ARRAY_AGG",
    "LISTAGG",
    "STDDEV",
    "STDDEV_SAMP",
    "STDDEV_POP",
    "VARIANCE",
    "VAR_SAMP",
    "VAR_POP",
    "APPROX_PERCENTILE",
];

/// Functions of other SQL dialects, each with what does the same here.
const OTHER_DIALECTS: [(&str, &str); 11] = [
    ("DATE_PART", "EXTRACT(unit FROM time)"),
    ("DATE_TRUNC", "FLOOR(time TO unit)"),
    ("DAY", "DAYOFMONTH(time)"),
    ("LCASE", "LOWER(text)"),
    ("LEN", "CHAR_LENGTH(text)"),
    ("LENGTH", "CHAR_LENGTH(text)"),
    ("NVL", "IFNULL(value, otherwise)"),
    ("SHA2", "SHA256(value)"),
    ("SPLIT_PART", "SPLIT_INDEX(text, separator, index), which counts from 0"),
    ("TO_CHAR", "DATE_FORMAT(time, pattern)"),
    ("UCASE", "UPPER(text)"),
];

const FUNCTIONS: &[Function] = &[
    function("ABS(number)", 1..=1, number::abs),
    function("ARRAY[value, ...]", 1..=MAX_ARGUMENTS, constructors::array),
    function("ARRAY_CONTAINS(array, value)", 2..=2, |context, terms| {
        collections::search(context, Search::Presence, terms)
    }),
    function("ARRAY_DISTINCT(array)", 1..=1, collections::distinct),
    function("ARRAY_JOIN(array, separator)", 2..=2, collections::join),
    function("ARRAY_POSITION(array, value)", 2..=2, |context, terms| {
        collections::search(context, Search::Position, terms)
    }),
    function("ARRAY_REVERSE(array)", 1..=1, collections::reverse),
    function("ARRAY_SLICE(array, start[, end])", 2..=3, collections::slice),
    function("ARRAY_SORT(array)", 1..=1, collections::sort),
    function("BTRIM(text[, characters])", 1..=2, |_, terms| text::trim(string::btrim(), terms)),
    function("CARDINALITY(array or map)", 1..=1, collections::cardinality),
    function("CEIL(number)", 1..=1, number::ceil),
    function("CEILING(number)", 1..=1, number::ceil),
    function("CHAR_LENGTH(text)", 1..=1, text::length),
    function("COALESCE(value, ...)", 1..=MAX_ARGUMENTS, coalesce),
    function("CONCAT(text, ...)", 1..=MAX_ARGUMENTS, text::concat),
    function("CONCAT_WS(separator, text, ...)", 2..=MAX_ARGUMENTS, text::concat_ws),
    function("CURRENT_DATE", 0..=0, |context, _| time::now(context, ColumnType::Date)),
    function("CURRENT_TIME", 0..=0, |context, _| time::now(context, ColumnType::Time)),
    function("CURRENT_TIMESTAMP", 0..=0, |context, _| time::now(context, ColumnType::TimestampTz)),
    function("DATE_ADD(time, days)", 2..=2, interval::date_add),
    function("DATE_FORMAT(time, pattern)", 2..=2, time::date_format),
    function("DATE_FORMAT_TZ(timestamp[, pattern], zone)", 2..=3, time::date_format_tz),
    function("DAYOFMONTH(time)", 1..=1, |context, terms| extract("DAY", terms[0].clone(), context.zone)),
    function("DAYOFWEEK(time)", 1..=1, |context, terms| extract("DOW", terms[0].clone(), context.zone)),
    function("DAYOFYEAR(time)", 1..=1, |context, terms| extract("DOY", terms[0].clone(), context.zone)),
    function("ENDSWITH(text, part)", 2..=2, |_, terms| search::has_at_end(string::ends_with(), terms)),
    function("EXP(number)", 1..=1, |_, terms| number::of_doubles(math::exp(), terms)),
    function("FLOOR(number)", 1..=1, number::floor),
    function("FROM_BASE64(text)", 1..=1, |_, terms| encoding::from_base64(ColumnType::Text, terms)),
    function("FROM_BASE64_BINARY(text)", 1..=1, |_, terms| encoding::from_base64(ColumnType::Bytes, terms)),
    function("FROM_UNIXTIME(seconds[, pattern])", 1..=2, time::from_unixtime),
    function("GREATEST(value, ...)", 1..=MAX_ARGUMENTS, greatest),
    function("HMAC_SHA256(value, key)", 2..=2, hash::hmac_sha256),
    function("HOUR(time)", 1..=1, |context, terms| extract("HOUR", terms[0].clone(), context.zone)),
    function("IF(condition, value, otherwise)", 3..=3, if_else),
    function("IFNULL(value, otherwise)", 2..=2, coalesce),
    function("INSTR(text, part)", 2..=2, search::instr),
    function("JSON_OBJECT('name', value, ...)", 2..=MAX_ARGUMENTS, json::json_object),
    function("JSON_QUERY(text, path)", 2..=2, json::json_query),
    function("JSON_VALUE(text, path)", 2..=2, json::json_value),
    function("LEAST(value, ...)", 1..=MAX_ARGUMENTS, least),
    function("LEFT(text, length)", 2..=2, |_, terms| text::end(Side::Left, terms)),
    function("LN(number)", 1..=1, |_, terms| number::of_doubles(math::ln(), terms)),
    function("LOCALTIME", 0..=0, |context, _| time::now(context, ColumnType::Time)),
    function("LOCALTIMESTAMP", 0..=0, |context, _| time::now(context, ColumnType::Timestamp)),
    function("LOCATE(part, text[, start])", 2..=3, search::locate),
    function("LOG10(number)", 1..=1, |_, terms| number::of_doubles(math::log10(), terms)),
    function("LOWER(text)", 1..=1, |_, terms| text::change_case(string::lower(), terms)),
    function("LPAD(text, length[, padding])", 2..=3, |_, terms| padding::pad(Side::Left, terms)),
    function("LTRIM(text[, characters])", 1..=2, |_, terms| text::trim(string::ltrim(), terms)),
    function("MAP('key', value, ...)", 2..=MAX_ARGUMENTS, constructors::map),
    function("MAP_ENTRIES(map)", 1..=1, |_, terms| collections::map_part(MapPart::Entries, terms)),
    function("MAP_KEYS(map)", 1..=1, |_, terms| collections::map_part(MapPart::Keys, terms)),
    function("MAP_VALUES(map)", 1..=1, |_, terms| collections::map_part(MapPart::Values, terms)),
    function("MD5(value)", 1..=1, hash::digest::<md5::Md5>),
    function("MINUTE(time)", 1..=1, |context, terms| extract("MINUTE", terms[0].clone(), context.zone)),
    function("MOD(number, divisor)", 2..=2, number::modulo),
    function("MONTH(time)", 1..=1, |context, terms| extract("MONTH", terms[0].clone(), context.zone)),
    function("NAMED_STRUCT('name', value, ...)", 2..=MAX_ARGUMENTS, |_, terms| constructors::named_struct(terms)),
    function("NOW()", 0..=0, |context, _| time::now(context, ColumnType::TimestampTz)),
    function("NULLIF(value, other)", 2..=2, null_if),
    function("PARSE_JSON(text[, allow_duplicate_keys])", 1..=2, json::parse_json),
    function("POWER(number, exponent)", 2..=2, |_, terms| number::of_doubles(math::power(), terms)),
    function("QUARTER(time)", 1..=1, |context, terms| extract("QUARTER", terms[0].clone(), context.zone)),
    function("REGEXP(text, pattern)", 2..=2, text::regexp),
    function("REGEXP_EXTRACT(text, pattern[, group])", 2..=3, search::regexp_extract),
    function("REGEXP_REPLACE(text, pattern, replacement)", 3..=3, text::regexp_replace),
    function("REPEAT(text, count)", 2..=2, padding::repeat),
    function("REPLACE(text, old, new)", 3..=3, text::replace),
    function("RIGHT(text, length)", 2..=2, |_, terms| text::end(Side::Right, terms)),
    function("ROUND(number[, digits])", 1..=2, number::round),
    function("ROW(value, ...)", 2..=MAX_ARGUMENTS, |_, terms| constructors::named_struct(terms)),
    function("RPAD(text, length[, padding])", 2..=3, |_, terms| padding::pad(Side::Right, terms)),
    function("RTRIM(text[, characters])", 1..=2, |_, terms| text::trim(string::rtrim(), terms)),
    function("SECOND(time)", 1..=1, |context, terms| extract("SECOND", terms[0].clone(), context.zone)),
    function("SHA256(value)", 1..=1, hash::digest::<sha2::Sha256>),
    function("SPLIT(text, separator)", 2..=2, collections::split),
    function("SPLIT_INDEX(text, separator, index)", 3..=3, search::split_index),
    function("SQRT(number)", 1..=1, |_, terms| number::of_doubles(math::sqrt(), terms)),
    function("STARTSWITH(text, part)", 2..=2, |_, terms| search::has_at_end(string::starts_with(), terms)),
    function("SUBSTR(text, start[, length])", 2..=3, text::substr),
    function("TIMESTAMPADD(unit, count, timestamp)", 3..=3, interval::timestamp_add),
    function("TIMESTAMPDIFF(unit, from, to)", 3..=3, interval::timestamp_diff),
    function("TIMESTAMP_DIFF('unit', from, to)", 3..=3, interval::timestamp_diff),
    function("TO_BASE64(value)", 1..=1, encoding::to_base64),
    function("TO_DATE(text[, pattern])", 1..=2, time::to_date),
    function("TO_TIMESTAMP(text[, pattern])", 1..=2, time::to_timestamp),
    function("TO_TIMESTAMP_LTZ(number[, precision]) or (text[, pattern[, zone]])", 1..=3, time::to_timestamp_ltz),
    function("TRY_PARSE_JSON(text[, allow_duplicate_keys])", 1..=2, json::try_parse_json),
    function("UNIX_TIMESTAMP([text[, pattern]])", 0..=2, time::unix_timestamp),
    function("UPPER(text)", 1..=1, |_, terms| text::change_case(string::upper(), terms)),
    function("UUID()", 0..=0, uuid),
    function("WEEK(time)", 1..=1, |context, terms| extract("WEEK", terms[0].clone(), context.zone)),
    function("YEAR(time)", 1..=1, |context, terms| extract("YEAR", terms[0].clone(), context.zone)),
];

impl Function {
    fn name(&self) -> &'static str {
        self.usage.split_once(['(', '[']).map_or(self.usage, |(name, _)| name)
    }

    pub fn call(&self, context: &mut Context, arguments: Vec<Term>) -> TermResult {
        if !self.argument_count.contains(&arguments.len()) {
            return Err(SqlError::new("the number of arguments is wrong:", format!("write {}", self.usage)));
        }
        (self.build)(context, arguments)
    }
}

pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(Function::name)
}

pub fn is_taken(name: &str) -> bool {
    names().chain(AGGREGATES).any(|known| known.eq_ignore_ascii_case(name))
}

/// Finds a function by its name, in any letter case.
pub fn find(name: &str) -> Result<&'static Function, SqlError> {
    if let Some(function) = FUNCTIONS.iter().find(|function| function.name().eq_ignore_ascii_case(name)) {
        return Ok(function);
    }
    let upper = name.to_uppercase();
    if AGGREGATES.contains(&upper.as_str()) {
        let fix = "name it in a window's `aggregate`, as in `COUNT(*) AS orders`, and use that name here";
        return Err(SqlError::new("only a window's `aggregate` can call", fix).about(name));
    }

    // A typing mistake seldom hits the first letter, and COS is no misspelling of ABS.
    let alike = names().filter(|known| known.chars().next() == upper.chars().next());
    let fix = if let Some((_, ours)) = OTHER_DIALECTS.iter().find(|(theirs, _)| *theirs == upper) {
        format!("write {ours}")
    } else if let Some(similar) = closest(name, alike) {
        format!("did you mean `{similar}`?")
    } else {
        "docs/reference/expressions.md lists the functions".to_owned()
    };
    Err(SqlError::new("unknown function", fix).about(name))
}

fn coalesce(context: &mut Context, terms: Vec<Term>) -> TermResult {
    operators::coalesce(terms, context.zone)
}

fn greatest(context: &mut Context, terms: Vec<Term>) -> TermResult {
    operators::extreme(core::greatest(), terms, context.zone)
}

fn least(context: &mut Context, terms: Vec<Term>) -> TermResult {
    operators::extreme(core::least(), terms, context.zone)
}

fn if_else(context: &mut Context, terms: Vec<Term>) -> TermResult {
    operators::case(vec![terms[0].clone()], vec![terms[1].clone()], terms[2].clone(), context.zone)
}

fn null_if(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let is_equal = operators::compare(terms[0].clone(), Operator::Eq, terms[1].clone(), context.zone)?;
    operators::case(vec![is_equal], vec![Term::null()], terms[0].clone(), context.zone)
}

fn uuid(context: &mut Context, _: Vec<Term>) -> TermResult {
    context.is_volatile = true;
    let mut term = Term::call(string::uuid(), &[], ColumnType::Text)?;
    term.is_random = true;
    Ok(term)
}
