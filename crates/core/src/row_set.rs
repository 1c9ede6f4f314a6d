//! Parts of a table that are told by the values of its columns, such as the rows of one partition.
//!
//! A source, the snapshot and each sink decide on their own which rows a set has, and must agree. So a set only compares
//! integers, times and exact text. Checkpoints store these types.

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Int16Type, Int32Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use serde::{Deserialize, Serialize};

use crate::calendar::MICROS_PER_DAY;
use crate::special::{DateValue, InvalidDate, TimestampValue};
use crate::{ColumnType, TableSchema};

/// One value of a row, as far as a [`RowSet`] tells values apart.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Integer(i64),
    /// Microseconds since 1970. A date is its first moment, and an infinity is the least or the greatest number.
    Time(i64),
    Text(&'a str),
    /// Nothing can be said of the value.
    Unknown,
}

impl<'a> Scalar<'a> {
    pub fn of(array: &'a dyn Array, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match array.data_type() {
            DataType::Int16 => Self::Integer(array.as_primitive::<Int16Type>().value(row).into()),
            DataType::Int32 => Self::Integer(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Self::Integer(array.as_primitive::<Int64Type>().value(row)),
            DataType::Utf8 => Self::Text(array.as_string::<i32>().value(row)),
            DataType::Date32 => Self::of_date(array.as_primitive::<Date32Type>().value(row)),
            DataType::Timestamp(..) => Self::of_timestamp(array.as_primitive::<TimestampMicrosecondType>().value(row)),
            _ => Self::Unknown,
        }
    }

    pub fn of_date(cell: i32) -> Self {
        match DateValue::from_cell(cell) {
            DateValue::Days(days) => Self::Time(i64::from(days).saturating_mul(MICROS_PER_DAY)),
            DateValue::Infinity => Self::Time(i64::MAX),
            DateValue::NegativeInfinity | DateValue::Invalid(InvalidDate::ZERO) => Self::Time(i64::MIN),
            DateValue::Invalid(_) => Self::Unknown,
        }
    }

    fn of_timestamp(cell: i64) -> Self {
        match TimestampValue::from_cell(cell) {
            TimestampValue::Micros(micros) => Self::Time(micros),
            TimestampValue::Infinity | TimestampValue::Far { .. } => Self::Time(i64::MAX),
            TimestampValue::NegativeInfinity | TimestampValue::Invalid { date: InvalidDate::ZERO, .. } => {
                Self::Time(i64::MIN)
            }
            TimestampValue::Invalid { .. } => Self::Unknown,
        }
    }
}

/// The numbers from `from` on and below `until`. `None` is an open end.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub from: Option<i64>,
    pub until: Option<i64>,
}

impl Span {
    pub fn contains(self, number: i64) -> bool {
        self.from.is_none_or(|from| from <= number) && self.until.is_none_or(|until| number < until)
    }
}

/// No set has NULL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueSet {
    IntegerSpan(Span),
    /// The ends are those of [`Scalar::Time`].
    TimeSpan(Span),
    /// The numbers are sorted.
    Integers(Vec<i64>),
    /// The texts are compared byte by byte.
    Texts(Vec<String>),
}

impl ValueSet {
    pub fn integers(mut numbers: Vec<i64>) -> Self {
        numbers.sort_unstable();
        numbers.dedup();
        Self::Integers(numbers)
    }

    /// Whether the set can tell the values of a column of this type.
    pub fn fits(&self, ty: &ColumnType) -> bool {
        match self {
            Self::IntegerSpan(_) | Self::Integers(_) => ty.is_integer(),
            Self::TimeSpan(_) => matches!(ty, ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz),
            Self::Texts(_) => *ty == ColumnType::Text,
        }
    }

    fn contains(&self, value: Scalar) -> Membership {
        let is_member = match (self, value) {
            (_, Scalar::Null) => false,
            (Self::IntegerSpan(span), Scalar::Integer(number)) | (Self::TimeSpan(span), Scalar::Time(number)) => {
                span.contains(number)
            }
            (Self::Integers(numbers), Scalar::Integer(number)) => numbers.binary_search(&number).is_ok(),
            (Self::Texts(texts), Scalar::Text(text)) => texts.iter().any(|member| member == text),
            _ => return Membership::Unknown,
        };
        if is_member { Membership::Inside } else { Membership::Outside }
    }
}

/// The order makes `min` an AND, and `max` an OR.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Membership {
    Outside,
    Unknown,
    Inside,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    /// A [`crate::Column::id`].
    pub column: u32,
    pub values: ValueSet,
}

/// The rows that meet every condition of at least one of the alternatives.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RowSet(Vec<Vec<Condition>>);

impl RowSet {
    pub fn all() -> Self {
        Self::meeting(Vec::new())
    }

    pub fn meeting(conditions: Vec<Condition>) -> Self {
        Self(vec![conditions])
    }

    pub fn is_all(&self) -> bool {
        self.0.iter().any(Vec::is_empty)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn alternatives(&self) -> &[Vec<Condition>] {
        &self.0
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter().flatten()
    }

    /// Adds the rows of `other`. Spans that meet become one, so a partition a day leaves a single alternative.
    pub fn add(&mut self, other: &Self) {
        for alternative in &other.0 {
            if !self.0.iter_mut().any(|own| extend(own, alternative)) {
                self.0.push(alternative.clone());
            }
        }
        if self.is_all() {
            *self = Self::all();
        }
    }

    /// The rows of this set that also meet these conditions.
    pub fn and(&self, conditions: &[Condition]) -> Self {
        Self(self.0.iter().map(|own| [own, conditions].concat()).collect())
    }

    /// The same set in a table whose columns have other ids. Returns `None` if `new_id` has none for a condition.
    pub fn with_columns(&self, new_id: impl Fn(&Condition) -> Option<u32>) -> Option<Self> {
        let mut renamed = self.clone();
        for condition in renamed.0.iter_mut().flatten() {
            condition.column = new_id(condition)?;
        }
        Some(renamed)
    }

    /// Whether the table has every column that the set goes by, in a type that it can tell.
    pub fn fits(&self, schema: &TableSchema) -> bool {
        self.conditions().all(|condition| {
            schema.columns.iter().any(|column| column.id == condition.column && condition.values.fits(&column.ty))
        })
    }

    /// Whether a row's key is all that the set goes by, so that no update takes a row into it or out of it.
    pub fn goes_by_key(&self, schema: &TableSchema) -> bool {
        let key = schema.key_ids();
        self.conditions().all(|condition| key.contains(&condition.column))
    }

    /// `value_of` gives a row's value for a column's id.
    pub fn membership<'a>(&self, value_of: impl Fn(u32) -> Scalar<'a>) -> Membership {
        let of_alternative = |conditions: &Vec<Condition>| {
            let each = conditions.iter().map(|condition| condition.values.contains(value_of(condition.column)));
            each.min().unwrap_or(Membership::Inside)
        };
        self.0.iter().map(of_alternative).max().unwrap_or(Membership::Outside)
    }

    /// Whether a row of a batch is in the set, or cannot be told to be outside it.
    pub fn may_contain(&self, schema: &TableSchema, rows: &RecordBatch, row: usize) -> bool {
        let value_of = |id| match schema.columns.iter().position(|column| column.id == id) {
            Some(index) => Scalar::of(rows.column(index), row),
            None => Scalar::Unknown,
        };
        self.membership(value_of) != Membership::Outside
    }
}

/// Makes `own` take in `other` if one alternative can stand for both, and returns whether it has.
fn extend(own: &mut [Condition], other: &[Condition]) -> bool {
    use ValueSet::{IntegerSpan, TimeSpan};

    if own == other {
        return true;
    }
    let ([own], [other]) = (own, other) else { return false };
    match (&mut own.values, &other.values) {
        (IntegerSpan(span), IntegerSpan(next)) | (TimeSpan(span), TimeSpan(next))
            if own.column == other.column && span.until.is_some() && span.until == next.from =>
        {
            span.until = next.until;
            true
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(column: u32, from: i64, until: i64) -> Condition {
        Condition { column, values: ValueSet::IntegerSpan(Span { from: Some(from), until: Some(until) }) }
    }

    #[test]
    fn a_span_has_its_start_and_not_its_end() {
        let set = RowSet::meeting(vec![span(1, 10, 20)]);
        let inside: Vec<i64> =
            (0..30).filter(|&number| set.membership(|_| Scalar::Integer(number)) == Membership::Inside).collect();
        assert_eq!(inside, Vec::from_iter(10..20));
        assert_eq!(set.membership(|_| Scalar::Null), Membership::Outside);
    }

    #[test]
    fn a_value_of_another_kind_decides_nothing_unless_another_column_does() {
        let set = RowSet::meeting(vec![span(1, 10, 20), span(2, 0, 5)]);
        let with_second =
            |second| set.membership(|id| if id == 1 { Scalar::Text("12") } else { Scalar::Integer(second) });
        assert_eq!(with_second(3), Membership::Unknown);
        assert_eq!(with_second(7), Membership::Outside);
    }

    #[test]
    fn spans_that_meet_become_one() {
        let mut set = RowSet::default();
        for day in 0..1000 {
            set.add(&RowSet::meeting(vec![span(1, day, day + 1)]));
        }
        assert_eq!(set, RowSet::meeting(vec![span(1, 0, 1000)]));

        set.add(&RowSet::meeting(vec![span(1, 2000, 2001)]));
        assert_eq!(set.membership(|_| Scalar::Integer(1500)), Membership::Outside);
        assert_eq!(set.membership(|_| Scalar::Integer(2000)), Membership::Inside);
    }
}
