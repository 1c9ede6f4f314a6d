//! Decodes PostgreSQL's text for a value into a column builder. The settings of every connection fix the form of that text.

use pipeline_api::special::{DateValue, DecimalValue, TimestampValue};
use pipeline_api::{Code, ColumnBuilder, Error, Result, RowsBuilder, TableSchema, Values, calendar, text};

const MALFORMED: &str = "the value is not spelt as its type demands";
const MICROS_PER_DAY: i128 = calendar::MICROS_PER_DAY as i128;

/// Adds one row, which has a value for each column. `None` is NULL.
pub fn push_row(rows: &mut RowsBuilder, schema: &TableSchema, values: &[Option<&[u8]>]) -> Result<()> {
    if values.len() != rows.columns.len() {
        let message = format!("a row of {} has {} values for {} columns", schema.id, values.len(), rows.columns.len());
        return Err(Error::new(Code::BadReply, message).of_table(&schema.id));
    }
    for (index, (column, value)) in rows.columns.iter_mut().zip(values).enumerate() {
        push(column, *value).map_err(|cause| bad_value(schema, values, index, cause))?;
    }
    Ok(())
}

#[cold]
fn bad_value(schema: &TableSchema, values: &[Option<&[u8]>], column: usize, cause: &str) -> Error {
    let key = schema.key.iter().map(|&index| String::from_utf8_lossy(values[index].unwrap_or_default()).into_owned());
    let row = text::describe_row(schema, key.collect());
    Error::new(Code::BadValue, format!("{row}, column {}: {cause}", schema.columns[column].name)).of_row(&schema.id)
}

/// Adds one value. An error says what is wrong with it.
#[inline]
pub fn push(column: &mut ColumnBuilder, value: Option<&[u8]>) -> Result<(), &'static str> {
    match value {
        Some(text) => column.push(|values| append(values, text)),
        None => {
            column.push_null();
            Ok(())
        }
    }
}

#[inline]
fn append(values: &mut Values, text: &[u8]) -> Result<(), &'static str> {
    match values {
        Values::Boolean(values) => values.push(text == b"t"),
        Values::Int16(values) => values.push(integer(text).ok_or(MALFORMED)?),
        Values::Int32(values) => values.push(integer(text).ok_or(MALFORMED)?),
        Values::Int64(values) => values.push(integer(text).ok_or(MALFORMED)?),
        Values::Float32(values) => values.push(float(text).ok_or(MALFORMED)?),
        Values::Float64(values) => values.push(float(text).ok_or(MALFORMED)?),
        Values::Decimal { unscaled, scale } => unscaled.push(decimal(text, *scale).ok_or(MALFORMED)?),
        Values::Text(bytes) => bytes.extend_from_slice(text),
        Values::Bytes(bytes) => {
            let digits = text.strip_prefix(b"\\x").ok_or(MALFORMED)?;
            let start = bytes.len();
            bytes.resize(start + digits.len() / 2, 0);
            hex::decode_to_slice(digits, &mut bytes[start..]).map_err(|_| MALFORMED)?;
        }
        Values::Date(values) => values.push(date(text).ok_or(MALFORMED)?),
        Values::Time(values) => values.push(time(text).ok_or(MALFORMED)?),
        Values::Timestamp(values) => values.push(timestamp(text).ok_or(MALFORMED)?),
        // An array that does not start at index 1, or that has several dimensions, is kept as its text.
        Values::Array { server_texts, .. } if text.starts_with(b"[") || text.starts_with(b"{{") => {
            push(server_texts, Some(text))?
        }
        Values::Array { elements, .. } => array(elements, text)?,
        Values::Map { .. } | Values::Row(_) => return Err(MALFORMED),
    }
    Ok(())
}

/// Parses 1 to 19 decimal digits, which always fit.
fn digits(text: &[u8]) -> Option<u64> {
    if !(1..=19).contains(&text.len()) {
        return None;
    }
    let mut number = 0;
    for digit in text {
        if !digit.is_ascii_digit() {
            return None;
        }
        number = number * 10 + u64::from(digit - b'0');
    }
    Some(number)
}

fn integer<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    let number = match text {
        [b'-', rest @ ..] => 0i64.checked_sub_unsigned(digits(rest)?)?,
        _ => digits(text)?.try_into().ok()?,
    };
    number.try_into().ok()
}

fn float<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

fn decimal(text: &[u8], scale: u8) -> Option<i128> {
    if text == b"NaN" { Some(DecimalValue::NaN.to_cell()) } else { text::parse_decimal(text, scale) }
}

/// The date that a date or a timestamp starts with.
struct LeadingDate<'a> {
    days_since_1970: i64,
    /// The text between the date and the era, which is a timestamp's time of day.
    rest: &'a [u8],
}

/// Parses `YYYY-MM-DD`, whose year may have up to seven digits, and the ` BC` that the whole text may end in.
fn leading_date(text: &[u8]) -> Option<LeadingDate<'_>> {
    let without_era = text.strip_suffix(b" BC");
    let is_bc = without_era.is_some();
    let text = without_era.unwrap_or(text);

    let year_length = text.iter().take(8).position(|&byte| byte == b'-')?;
    let (year, rest) = text.split_at(year_length);
    let ([_, month @ .., b'-', d1, d2], rest) = rest.split_first_chunk::<6>()? else { return None };
    let year = digits(year)? as i64;
    let month = digits(month)? as i64;
    let day = digits(&[*d1, *d2])? as i64;

    // There is no year 0 in the text, so 1 BC is year 0 of the calendar.
    let year = if is_bc { 1 - year } else { year };
    Some(LeadingDate { days_since_1970: calendar::days_from_civil(year, month, day), rest })
}

fn date(text: &[u8]) -> Option<i32> {
    match text {
        b"infinity" => Some(DateValue::Infinity.to_cell()),
        b"-infinity" => Some(DateValue::NegativeInfinity.to_cell()),
        _ => {
            let date = leading_date(text).filter(|date| date.rest.is_empty())?;
            date.days_since_1970.try_into().ok()
        }
    }
}

/// Parses `HH:MM:SS` and an optional fraction into microseconds since midnight.
fn time(text: &[u8]) -> Option<i64> {
    let ([h1, h2, b':', m1, m2, b':', s1, s2], fraction) = text.split_first_chunk()? else { return None };
    let seconds = digits(&[*h1, *h2])? * 3600 + digits(&[*m1, *m2])? * 60 + digits(&[*s1, *s2])?;
    let micros = match fraction {
        [] => 0,
        [b'.', fraction @ ..] if fraction.len() <= 6 => digits(fraction)? * 10u64.pow(6 - fraction.len() as u32),
        _ => return None,
    };
    Some((seconds * 1_000_000 + micros) as i64)
}

fn timestamp(text: &[u8]) -> Option<i64> {
    match text {
        b"infinity" => Some(TimestampValue::Infinity.to_cell()),
        b"-infinity" => Some(TimestampValue::NegativeInfinity.to_cell()),
        _ => {
            let date = leading_date(text)?;
            let clock = date.rest.strip_prefix(b" ")?;
            let micros_of_day = time(clock.strip_suffix(b"+00").unwrap_or(clock))?;
            let micros = i128::from(date.days_since_1970) * MICROS_PER_DAY + i128::from(micros_of_day);
            TimestampValue::from_micros(micros).map(TimestampValue::to_cell)
        }
    }
}

/// Adds the elements of an array such as `{a,NULL,"b c"}`.
fn array(elements: &mut ColumnBuilder, text: &[u8]) -> Result<(), &'static str> {
    let mut rest = text.strip_prefix(b"{").and_then(|text| text.strip_suffix(b"}")).ok_or(MALFORMED)?;
    let mut unquoted = Vec::new();
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            rest = unquote(quoted, &mut unquoted).ok_or(MALFORMED)?;
            push(elements, Some(&unquoted))?;
        } else {
            let length = rest.iter().position(|&byte| byte == b',').unwrap_or(rest.len());
            let element = &rest[..length];
            rest = &rest[length..];
            push(elements, (element != b"NULL").then_some(element))?;
        }
        rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    Ok(())
}

/// Reads an element from after its opening quote into `unquoted`, and returns what follows its closing quote.
fn unquote<'a>(quoted: &'a [u8], unquoted: &mut Vec<u8>) -> Option<&'a [u8]> {
    unquoted.clear();
    let mut bytes = quoted.iter();
    loop {
        match bytes.next()? {
            b'"' => return Some(bytes.as_slice()),
            b'\\' => unquoted.push(*bytes.next()?),
            &byte => unquoted.push(byte),
        }
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::ColumnType;

    use super::*;

    /// Each sample is a type, the server's text for a value, and our own text for that value.
    fn samples() -> Vec<(ColumnType, &'static str, &'static str)> {
        let list = |element| ColumnType::Array(Box::new(element));
        vec![
            (ColumnType::Int64, "-9223372036854775808", "-9223372036854775808"),
            (ColumnType::Float32, "-Infinity", "-Infinity"),
            (ColumnType::Decimal { precision: 38, scale: 3 }, "-0.05", "-0.050"),
            (ColumnType::Bytes, "\\x00ff", "\\x00ff"),
            (ColumnType::Date, "4714-11-24 BC", "4714-11-24 BC"),
            (ColumnType::Date, "5874897-12-31", "5874897-12-31"),
            (ColumnType::Timestamp, "294276-12-31 23:59:59.999999", "294276-12-31 23:59:59.999999"),
            (list(ColumnType::Int32), "[0:1]={1,2}", "[0:1]={1,2}"),
            (ColumnType::Time, "24:00:00", "24:00:00"),
            (ColumnType::TimestampTz, "0044-03-15 12:00:00.25+00 BC", "0044-03-15 12:00:00.25Z BC"),
            (list(ColumnType::Text), r#"{a,NULL,"NULL","x,\"y\\",""}"#, r#"{"a",NULL,"NULL","x,\"y\\",""}"#),
            (
                list(ColumnType::Timestamp),
                r#"{"2024-02-29 01:02:03",infinity}"#,
                r#"{"2024-02-29 01:02:03","infinity"}"#,
            ),
        ]
    }

    fn round_trip(ty: &ColumnType, input: &[u8]) -> Option<String> {
        let mut column = ColumnBuilder::new(ty);
        push(&mut column, Some(input)).ok()?;
        Some(text::value(ty, &column.finish().ok()?, 0))
    }

    #[test]
    fn edge_values_survive() {
        for (ty, input, expected) in samples() {
            assert_eq!(round_trip(&ty, input.as_bytes()).as_deref(), Some(expected));
        }
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        for (ty, input) in [
            (&ColumnType::Int16, "32768"),
            (&ColumnType::Decimal { precision: 5, scale: 1 }, "1.25"),
            (&ColumnType::Timestamp, "400000-12-31 23:59:59"),
        ] {
            assert_eq!(round_trip(ty, input.as_bytes()), None, "{input}");
        }
    }

    #[test]
    fn altered_text_never_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        let samples = samples();
        let mut refused = 0;
        for _ in 0..50_000 {
            let (ty, input, _) = random.choice(&samples).unwrap();
            let mut input = input.as_bytes()[..random.usize(1..=input.len())].to_vec();
            let index = random.usize(..input.len());
            input[index] = *random.choice(b"09-.:{}\",\\ \xff").unwrap();
            refused += usize::from(round_trip(ty, &input).is_none());
        }
        assert!(refused > 25_000);
    }
}
