//! Checks one value against a column of the database, and gives it the text that the column takes.

use arrow_array::Array;
use pipeline_api::{Column, ColumnType, LogicalType, text};

use super::number::Number;
use super::{Values, json, list, moment};

/// The error says why the value does not fit, and quotes nothing of it.
type Checked = Result<String, String>;

/// What a text is the text of.
#[derive(Clone, Copy)]
struct Source<'a> {
    ty: &'a ColumnType,
    hint: Option<&'a LogicalType>,
}

impl Values {
    /// The text to send for a value that is not NULL.
    pub(crate) fn convert(&self, column: &Column, is_key: bool, array: &dyn Array, row: usize) -> Checked {
        let takes_lists = matches!(self, Self::Array(_) | Self::Set(_) | Self::Other { .. });
        let text = match &column.ty {
            ColumnType::Array(_) if !takes_lists => text::json(&column.ty, array, row),
            ty => text::value(ty, array, row),
        };
        let converted = self.convert_text(column, &text)?;

        let is_number = matches!(self, Self::Integer { .. } | Self::Decimal { .. } | Self::Float { .. } | Self::Year);
        if is_key
            && is_number
            && column.ty == ColumnType::Text
            && column.comparison().is_none()
            && self.normalize(&text) != text
        {
            return Err("another text of the key could become the same number".to_owned());
        }
        Ok(converted)
    }

    pub(crate) fn convert_text(&self, column: &Column, text: &str) -> Checked {
        self.check(Source { ty: &column.ty, hint: column.hint.0.as_deref() }, text)
    }

    /// Gives a value that is sent, and the same value as the server writes it, one text.
    pub(crate) fn normalize(&self, text: &str) -> String {
        let normalized = match self {
            Self::Integer { .. } | Self::Year | Self::Decimal { .. } | Self::Money => {
                Number::parse(&text.replace(['$', ','], "")).map(|number| number.to_string())
            }
            Self::Float { is_single: true, .. } => text.parse::<f32>().ok().map(|float| format!("{:?}", float + 0.0)),
            Self::Float { .. } => text.parse::<f64>().ok().map(|float| format!("{:?}", float + 0.0)),
            Self::Text { is_padded: true, .. } => Some(text.trim_end_matches(' ').to_owned()),
            Self::Json { .. } => json::normalize(text, true).ok(),
            Self::Array(element) => list::parse(text).map(|elements| {
                list::write(&Vec::from_iter(
                    elements.iter().map(|text| text.as_deref().map(|text| element.normalize(text))),
                ))
            }),
            Self::Bits(_) if text.starts_with("\\x") => {
                self.check(Source { ty: &ColumnType::Bytes, hint: None }, text).ok()
            }
            Self::Boolean | Self::Date(_) | Self::Time { .. } | Self::Timestamp { .. } => {
                self.check(Source { ty: &ColumnType::Text, hint: None }, text).ok()
            }
            _ => None,
        };
        normalized.unwrap_or_else(|| text.to_owned())
    }

    fn check(&self, source: Source, text: &str) -> Checked {
        match self {
            Self::Boolean => boolean(text).map(str::to_owned).ok_or_else(|| "it is neither true nor false".to_owned()),
            Self::Integer { min, max } => match number(source, text)?.to_integer() {
                Some(integer) if (*min..=*max).contains(&integer) => Ok(integer.to_string()),
                _ => Err(format!("it is not an integer from {min} to {max}")),
            },
            // The server reads a year of one or two digits as one of this century.
            Self::Year => match number(source, text)?.to_integer() {
                Some(year @ (0 | 1901..=2155)) => Ok(format!("{year:04}")),
                _ => Err("it is not a year from 1901 to 2155".to_owned()),
            },
            Self::Decimal { has_nan, .. } | Self::Float { has_nan, .. }
                if matches!(text, "NaN" | "Infinity" | "-Infinity") =>
            {
                if *has_nan {
                    Ok(text.to_owned())
                } else {
                    Err("it is not a finite number".to_owned())
                }
            }
            Self::Decimal { size, .. } => decimal(source, text, *size),
            Self::Money if Number::parse(text).is_some() => decimal(source, text, Some((19, 2))),
            Self::Float { is_single, .. } => float(source, text, *is_single),
            Self::Text { .. } => self.check_text(source, text),
            Self::Bytes { max_length, is_fixed } => bytes(source, text, *max_length, *is_fixed),
            Self::Bits(count) => {
                bits(source, text, *count).ok_or_else(|| format!("it is not a string of {count} bits"))
            }
            Self::Date(calendar) => moment::date(text, *calendar),
            Self::Time { digits, calendar } => moment::time(text, *digits, *calendar),
            Self::Timestamp { digits, calendar } => moment::timestamp(text, *digits, *calendar),
            Self::Json { has_exact_numbers } => json::normalize(text, *has_exact_numbers).map(|_| text.to_owned()),
            Self::Uuid => uuid::Uuid::try_parse(text.strip_prefix("\\x").unwrap_or(text))
                .map(|uuid| uuid.to_string())
                .map_err(|_| "it is not a UUID".to_owned()),
            Self::Enum(labels) if labels.iter().any(|label| label == text) => Ok(text.to_owned()),
            Self::Enum(_) => Err("it is none of the labels".to_owned()),
            Self::Set(labels) => set(source, text, labels),
            Self::Array(element) => array(source, text, element),
            Self::Other { digits: Some(digits) } if moment::fraction_digits(text) > *digits => {
                Err(moment::too_fine(*digits))
            }
            Self::Money | Self::Other { .. } => Ok(text.to_owned()),
        }
    }

    fn check_text(&self, source: Source, text: &str) -> Checked {
        let Self::Text { max_characters, max_bytes, is_padded, has_nul } = self else { return Ok(text.to_owned()) };
        let is_padding = *is_padded && matches!(source.hint, Some(LogicalType::Padded(_)));
        let text = if is_padding { text.trim_end_matches(' ') } else { text };
        if !has_nul && text.contains('\0') {
            return Err("it has a NUL character".to_owned());
        }
        if *is_padded && text.ends_with(' ') {
            return Err("it ends in a space, which would be lost".to_owned());
        }
        match (max_characters, max_bytes) {
            (Some(most), _) if text.chars().count() > *most => Err(format!("it has more than {most} characters")),
            (_, Some(most)) if text.len() > *most => Err(format!("it has more than {most} bytes")),
            _ => Ok(text.to_owned()),
        }
    }
}

fn boolean(text: &str) -> Option<&'static str> {
    match text {
        "true" | "t" | "1" => Some("1"),
        "false" | "f" | "0" => Some("0"),
        _ => None,
    }
}

fn number(source: Source, text: &str) -> Result<Number, String> {
    let text = boolean(text).filter(|_| *source.ty == ColumnType::Boolean).unwrap_or(text);
    Number::parse(text).ok_or_else(|| "it is not a number".to_owned())
}

fn decimal(source: Source, text: &str, size: Option<(i64, i64)>) -> Checked {
    let number = number(source, text)?;
    match size {
        Some((precision, scale)) if number.fits(precision, scale) => Ok(number.to_string()),
        Some((precision, scale)) => {
            Err(format!("it has more than {} digits before its point, or {scale} after it", precision - scale))
        }
        // Such a column keeps the zeros at a number's end.
        None if *source.ty != ColumnType::Boolean => Ok(text.to_owned()),
        None => Ok(number.to_string()),
    }
}

fn float(source: Source, text: &str, is_single: bool) -> Checked {
    if *source.ty == ColumnType::Float32 || (*source.ty == ColumnType::Float64 && !is_single) {
        return Ok(text.to_owned());
    }
    let number = number(source, text)?;
    if number.survives_as_float(is_single) { Ok(number.to_string()) } else { Err("it would be rounded".to_owned()) }
}

fn bytes(source: Source, text: &str, max_length: Option<usize>, is_fixed: bool) -> Checked {
    let written = if *source.ty == ColumnType::Bytes { text.to_owned() } else { format!("\\x{}", hex::encode(text)) };
    let length = written.len().saturating_sub(2) / 2;
    match max_length {
        Some(most) if length > most => Err(format!("it has more than {most} bytes")),
        Some(most) if length < most && is_fixed => {
            Err(format!("it has fewer than {most} bytes, and would be filled up"))
        }
        _ => Ok(written),
    }
}

/// Bytes stand for a big-endian number, as MySQL's BIT gives them.
fn bits(source: Source, text: &str, count: usize) -> Option<String> {
    let written = match source.ty {
        ColumnType::Boolean => boolean(text)?.to_owned(),
        ColumnType::Bytes => {
            hex::decode(text.strip_prefix("\\x")?).ok()?.iter().map(|byte| format!("{byte:08b}")).collect()
        }
        ty if ty.is_integer() => format!("{:b}", text.parse::<u64>().ok()?),
        _ => {
            return Some(text.to_owned())
                .filter(|text| text.len() == count && text.bytes().all(|bit| b"01".contains(&bit)));
        }
    };
    let significant = written.trim_start_matches('0');
    Some("0".repeat(count.checked_sub(significant.len())?) + significant)
}

/// The server would sort the labels, and drop one that comes twice.
fn set(source: Source, text: &str, labels: &[String]) -> Checked {
    let chosen: Option<Vec<String>> = match source.ty {
        ColumnType::Array(_) => list::parse(text).and_then(|elements| elements.into_iter().collect()),
        _ => Some(text.split(',').filter(|_| !text.is_empty()).map(str::to_owned).collect()),
    };
    let mut remaining = labels.iter();
    match chosen {
        Some(chosen) if chosen.iter().all(|label| remaining.any(|own| own == label)) => Ok(chosen.join(",")),
        _ => Err("it is not a list of the labels in their order".to_owned()),
    }
}

fn array(source: Source, text: &str, element: &Values) -> Checked {
    let Some(mut elements) = list::parse(text) else {
        // It may have several dimensions, whose elements cannot be checked here.
        let may_round = matches!(
            element,
            Values::Decimal { size: Some(_), .. }
                | Values::Float { is_single: true, .. }
                | Values::Time { digits: ..6, .. }
                | Values::Timestamp { digits: ..6, .. }
        );
        let is_alike = match source.ty {
            ColumnType::Array(own) => element.is_delivered_as(own),
            _ => true,
        };
        return if may_round && !is_alike {
            Err("it is not an array of one dimension".to_owned())
        } else {
            Ok(text.to_owned())
        };
    };
    let ty = match (source.ty, element) {
        (ColumnType::Array(ty), _) => ty,
        (_, Values::Bytes { .. }) => &ColumnType::Bytes,
        (ty, _) => ty,
    };
    for text in elements.iter_mut().flatten() {
        *text =
            element.check(Source { ty, ..source }, text).map_err(|cause| format!("of one of its elements, {cause}"))?;
    }
    Ok(list::write(&elements))
}

#[cfg(test)]
mod tests {
    use ColumnType::{Boolean, Bytes, Float64, Text};

    use super::super::Calendar::{Mysql, Postgres};
    use super::*;

    fn sent(values: &Values, ty: ColumnType, text: &str) -> Option<String> {
        values.convert_text(&Column::new(1, "c", ty, true), text).ok()
    }

    #[test]
    fn a_value_that_a_server_would_change_in_silence_is_refused() {
        let padded = Values::Text { max_characters: Some(3), max_bytes: None, is_padded: true, has_nul: false };
        let labels = vec!["a".to_owned(), "b".to_owned()];
        let cases = [
            (Values::integer(4, false), "1.5"),
            (Values::Year, "69"),
            (Values::Decimal { size: Some((5, 2)), has_nan: true }, "1.005"),
            (Values::Decimal { size: Some((5, -2)), has_nan: true }, "150"),
            (Values::Float { is_single: true, has_nan: true }, "16777217"),
            (Values::Float { is_single: false, has_nan: true }, "9007199254740993"),
            (padded.clone(), "a "),
            (padded, "abc "),
            (Values::Bytes { max_length: Some(4), is_fixed: true }, "abc"),
            (Values::Date(Postgres), "2031-05-09 00:00:01"),
            (Values::Date(Postgres), "today"),
            (Values::Time { digits: 0, calendar: Mysql }, "08:15:00.5"),
            (Values::Timestamp { digits: 3, calendar: Mysql }, "2031-05-09 08:15:00.2501"),
            (Values::Timestamp { digits: 6, calendar: Mysql }, "2031-05-09T08:15:00.1234567+02:00"),
            (Values::Json { has_exact_numbers: false }, "[0.12345678901234567890]"),
            (Values::Json { has_exact_numbers: true }, r#"{"a": 1, "a": 2}"#),
            (Values::Money, "1.005"),
            (Values::Enum(labels.clone()), "A"),
            (Values::Enum(labels.clone()), "1"),
            (Values::Set(labels), "b,a"),
            (Values::Array(Box::new(Values::Decimal { size: Some((3, 1)), has_nan: true })), "{1.5,1.55}"),
            (Values::Other { digits: Some(0) }, "08:15:00.5+02"),
        ];
        for (values, text) in cases {
            assert_eq!(sent(&values, Text, text), None, "{text} as {values:?}");
        }
    }

    #[test]
    fn a_value_that_fits_is_sent_as_the_column_takes_it() {
        let timestamp = Values::Timestamp { digits: 2, calendar: Postgres };
        let cases = [
            (Values::integer(1, false), Boolean, "true", "1"),
            (Values::integer(8, true), Text, "1.80e1", "18"),
            (Values::Year, Text, "0", "0000"),
            (Values::Decimal { size: None, has_nan: true }, Text, "1.50", "1.50"),
            (Values::Decimal { size: Some((9, 8)), has_nan: false }, Float64, "1e-7", "0.0000001"),
            (Values::Bits(10), Bytes, "\\x0201", "1000000001"),
            (Values::Uuid, Bytes, "\\x6B1E0C1E52B04BD69C0E3F1D7A9B2C44", "6b1e0c1e-52b0-4bd6-9c0e-3f1d7a9b2c44"),
            (timestamp.clone(), Text, "2031-05-09T00:15:00.250+02:00", "2031-05-08 22:15:00.25"),
            (timestamp, Text, "0044-03-15 12:00:00Z BC", "0044-03-15 12:00:00 BC"),
            (Values::Date(Mysql), Text, "0000-00-00", "0000-00-00"),
        ];
        for (values, ty, text, expected) in cases {
            assert_eq!(sent(&values, ty, text).as_deref(), Some(expected), "{text} as {values:?}");
        }
    }

    #[test]
    fn what_a_server_gives_back_has_the_text_of_what_was_sent() {
        let cases = [
            (Values::Boolean, "1", "t"),
            (Values::Decimal { size: Some((5, 2)), has_nan: true }, "1.5", "1.50"),
            (
                Values::Timestamp { digits: 6, calendar: Postgres },
                "2031-05-09 08:15:00.25",
                "2031-05-09 08:15:00.250+00",
            ),
            (Values::Json { has_exact_numbers: true }, r#"{"b":1e2,"a":"\u00e9"}"#, r#"{"a": "é", "b": 100}"#),
            (Values::Array(Box::new(Values::Boolean)), r#"{"1",NULL}"#, "{t,NULL}"),
            (Values::Bits(3), "101", "\\x05"),
        ];
        for (values, sent, given_back) in cases {
            assert_eq!(values.normalize(sent), values.normalize(given_back), "{values:?}");
        }
    }
}
