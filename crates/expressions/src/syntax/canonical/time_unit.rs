//! The canonical text of units of time, and the parts of an interval.

use sqlparser::ast::{DateTimeField, Expr, Interval, Value};

/// A plural is written as its singular.
pub fn unit_text(unit: &DateTimeField) -> String {
    use DateTimeField::*;
    let name = match unit {
        Year | Years => "YEAR",
        Quarter => "QUARTER",
        Month | Months => "MONTH",
        Week(None) | Weeks => "WEEK",
        Day | Days => "DAY",
        Doy | DayOfYear => "DOY",
        Dow | DayOfWeek => "DOW",
        Hour | Hours => "HOUR",
        Minute | Minutes => "MINUTE",
        Second | Seconds => "SECOND",
        refused => return refused.to_string(),
    };
    name.to_owned()
}

/// The count and the unit of `INTERVAL '3' DAY` or `INTERVAL 3 DAY`. A precision, as in `DAY(3)`, means nothing here.
pub fn interval_parts(interval: &Interval) -> Option<(i32, String)> {
    let Interval { value, leading_field: Some(unit), last_field: None, .. } = interval else { return None };
    let Expr::Value(value) = &**value else { return None };
    let (Value::SingleQuotedString(count) | Value::Number(count, _)) = &value.value else { return None };
    Some((count.trim().parse().ok()?, unit_text(unit)))
}
