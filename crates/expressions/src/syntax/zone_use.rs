//! Decides whether an expression may depend on the pipeline's time zone.
//!
//! The zone is part of a rule's stored digest exactly when the answer is yes. A different answer for the same rule would
//! look like an edit of the file, so the test cannot be made sharper. It says yes for some expressions that read no
//! zone, such as `status = 'UNKNOWN'`, and that only makes a change of the zone count as an edit of their rule.

use std::ops::ControlFlow;

use pipeline_core::calendar::parse_timestamp;
use sqlparser::ast::{self, CastKind, CeilFloorKind, DateTimeField, Expr, Value};

use super::canonical::{function_name, type_text};

const TIME_WORDS: [&str; 4] = ["DATE", "TIME", "CAST", "NOW"];
/// The short forms of EXTRACT.
const TIME_PARTS: [&str; 10] =
    ["YEAR", "QUARTER", "MONTH", "WEEK", "DAYOFYEAR", "DAYOFMONTH", "DAYOFWEEK", "HOUR", "MINUTE", "SECOND"];

/// Tells whether the name of a column, a function or a type counts as one that has to do with time. Letter case counts.
pub fn name_suggests_time(name: &str) -> bool {
    TIME_WORDS.iter().any(|word| name.contains(word))
}

pub fn may_read_zone(expr: &Expr) -> bool {
    let search = ast::visit_expressions(expr, |node| {
        if node_may_read_zone(node) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    search.is_break()
}

/// Looks at one node, and not at its operands.
fn node_may_read_zone(node: &Expr) -> bool {
    match node {
        Expr::Function(call) => {
            let name = function_name(call);
            name_suggests_time(&name) || TIME_PARTS.contains(&name.as_str())
        }
        Expr::Extract { .. } | Expr::Interval(_) => true,
        Expr::Ceil { field, .. } | Expr::Floor { field, .. } => {
            *field != CeilFloorKind::DateTimeField(DateTimeField::NoDateTime)
        }
        Expr::Cast { kind: CastKind::DoubleColon, data_type, .. } => name_suggests_time(&type_text(data_type)),
        Expr::Cast { .. } => true,
        Expr::TypedString(typed) => {
            let names_type = !typed.uses_odbc_syntax && name_suggests_time(&type_text(&typed.data_type));
            names_type || value_suggests_time(&typed.value.value)
        }
        Expr::Value(value) => value_suggests_time(&value.value),
        Expr::Identifier(name) => name_suggests_time(&name.value),
        Expr::CompoundIdentifier(names) => names.iter().any(|name| name_suggests_time(&name.value)),
        // These read no zone, but stored digests count them, since UNKNOWN contains NOW.
        Expr::IsUnknown(_) | Expr::IsNotUnknown(_) => true,
        _ => false,
    }
}

/// A string that holds a date or a timestamp is read in the zone when it is compared with an instant.
fn value_suggests_time(value: &Value) -> bool {
    let Value::SingleQuotedString(text) = value else { return false };
    name_suggests_time(text) || text.split('\'').any(|part| parse_timestamp(part.as_bytes()).is_some())
}

#[cfg(test)]
mod tests {
    use crate::parse_expression;

    fn may_read_zone(sql: &str) -> bool {
        parse_expression(sql).unwrap().may_read_zone()
    }

    #[test]
    fn times_and_casts_may_read_the_zone() {
        for sql in [
            "now()",
            "current_date",
            "1 + unix_timestamp(t)",
            "cast(n as int)",
            "try_cast(n as int)",
            "t::date",
            "hour(t)",
            "extract(day from t)",
            "floor(t to day)",
            "t + interval '1' day",
            "t > timestamp '2024-01-01 00:00:00'",
            "t in ('2024-01-01')",
            "MAX(n) FILTER (WHERE t > '2024-01-01T08:00')",
        ] {
            assert!(may_read_zone(sql), "{sql}");
        }
    }

    #[test]
    fn what_stored_digests_count_is_still_counted() {
        for sql in ["ORDER_DATE", "orders.UPDATED", "op = 'UPDATE'", "flag IS UNKNOWN"] {
            assert!(may_read_zone(sql), "{sql}");
        }
    }

    #[test]
    fn other_expressions_do_not() {
        for sql in ["order_date", "upper(s) || 'date'", "n::int", "floor(n)", "n > 20240101", "flag IS NULL"] {
            assert!(!may_read_zone(sql), "{sql}");
        }
    }
}
