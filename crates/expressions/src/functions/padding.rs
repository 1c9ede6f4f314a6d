//! Functions that make a text longer. DataFusion's own would take any amount of memory.

use pipeline_core::ColumnType::Text;
use pipeline_core::Values;

use super::arguments::as_bigint;
use super::context::Context;
use super::text::{MAX_GROWTH, Side, substring};
use crate::error::Cause;
use crate::eval::failure::NULL;
use crate::eval::kernel::{Row, per_row};
use crate::eval::term::{Term, TermResult};

/// A longer text is cut to the length. As in Flink, a negative length or an empty padding gives NULL.
pub fn pad(side: Side, mut terms: Vec<Term>) -> TermResult {
    terms.resize(3, Term::text(" "));
    let arguments = [terms[0].clone().expect(&Text)?, as_bigint(terms[1].clone())?, terms[2].clone().expect(&Text)?];
    per_row(&arguments, Text, move |row, out| {
        let length = usize::try_from(row.integer(1)).map_err(|_| NULL)?;
        let text = substring(row.text(0), 1, length);
        let pattern = row.text(2);
        let pattern_length = pattern.chars().count();
        let missing = length - text.chars().count();
        let whole_patterns = missing.checked_div(pattern_length).ok_or(NULL)?;

        let padding = repeated(row, pattern, whole_patterns, out)? + substring(pattern, 1, missing % pattern_length);
        out.push_bytes(match side {
            Side::Left => [&padding, text].concat(),
            Side::Right => [text, &padding].concat(),
        })
    })
}

/// A negative count gives an empty text.
pub fn repeat(_: &mut Context, terms: Vec<Term>) -> TermResult {
    per_row(&[terms[0].clone().expect(&Text)?, as_bigint(terms[1].clone())?], Text, |row, out| {
        let text = repeated(row, row.text(0), usize::try_from(row.integer(1)).unwrap_or(0), out)?;
        out.push_bytes(text)
    })
}

fn repeated(row: Row, text: &str, count: usize, out: &mut Values) -> Result<String, Cause> {
    // A batch that grows too much fails, and is then evaluated in smaller parts.
    let written = if row.is_alone() { 0 } else { out.buffer()?.len() };
    if text.len().saturating_mul(count).saturating_add(written) > MAX_GROWTH {
        return Err("the text would become over 16 MiB longer");
    }
    Ok(text.repeat(count))
}
