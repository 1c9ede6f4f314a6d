//! Turns the cells of a line into a statement's parameters, and the values of a result into text.

use mysql_async::consts::ColumnType as WireType;
use mysql_async::{Column, Value};
use pipeline_sql::Values;

use crate::types::BINARY_COLLATION;

pub fn to_parameter(cell: Option<&[u8]>, values: &Values) -> Value {
    let Some(cell) = cell else { return Value::NULL };
    let text = || std::str::from_utf8(cell).ok();
    let typed = match values {
        Values::Bytes { .. } => cell.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok()).map(Value::Bytes),
        Values::Bits(_) => text().and_then(|bits| u64::from_str_radix(bits, 2).ok()).map(Value::UInt),
        // The server would read the text as a double, and find the largest FLOAT out of range.
        Values::Float { is_single: true, .. } => text().and_then(|text| text.parse().ok()).map(Value::Float),
        Values::Integer { .. } => {
            text().and_then(|text| text.parse().map(Value::Int).or_else(|_| text.parse().map(Value::UInt)).ok())
        }
        _ => None,
    };
    typed.unwrap_or_else(|| Value::Bytes(cell.to_vec()))
}

pub fn to_text(value: Value, column: &Column) -> Option<String> {
    let is_textual = matches!(
        column.column_type(),
        WireType::MYSQL_TYPE_NEWDECIMAL | WireType::MYSQL_TYPE_DECIMAL | WireType::MYSQL_TYPE_JSON
    );
    Some(match value {
        Value::NULL => return None,
        Value::Bytes(bytes) if usize::from(column.character_set()) == BINARY_COLLATION && !is_textual => {
            format!("\\x{}", hex::encode(bytes))
        }
        Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Value::Int(number) => number.to_string(),
        Value::UInt(number) => number.to_string(),
        Value::Float(number) => format!("{number:?}"),
        Value::Double(number) => format!("{number:?}"),
        Value::Date(year, month, day, ..) if column.column_type() == WireType::MYSQL_TYPE_DATE => {
            format!("{year:04}-{month:02}-{day:02}")
        }
        Value::Date(year, month, day, hours, minutes, seconds, micros) => {
            format!("{year:04}-{month:02}-{day:02} {}", clock(hours.into(), minutes, seconds, micros))
        }
        Value::Time(is_negative, days, hours, minutes, seconds, micros) => {
            format!(
                "{}{}",
                if is_negative { "-" } else { "" },
                clock(days * 24 + u32::from(hours), minutes, seconds, micros)
            )
        }
    })
}

fn clock(hours: u32, minutes: u8, seconds: u8, micros: u32) -> String {
    let fraction = format!(".{micros:06}");
    format!("{hours:02}:{minutes:02}:{seconds:02}{}", fraction.trim_end_matches('0').trim_end_matches('.'))
}
