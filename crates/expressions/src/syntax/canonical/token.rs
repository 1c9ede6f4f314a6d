//! The canonical text of names and constants.

use sqlparser::ast::{Ident, ObjectName, Value};

/// Writes a name with the quotes that it was written with.
pub fn name_text(name: &Ident) -> String {
    match name.quote_style {
        Some(quote) => quoted(&name.value, quote),
        None => name.value.clone(),
    }
}

/// Writes the name of a function or a type, which may have several parts.
pub fn object_name_text(name: &ObjectName) -> String {
    let parts = name.0.iter().map(|part| part.as_ident().map_or_else(|| part.to_string(), name_text));
    parts.collect::<Vec<_>>().join(".")
}

pub fn value_text(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        Value::Boolean(value) => value.to_string(),
        Value::Number(digits, has_long_suffix) if *has_long_suffix => format!("{digits}L"),
        Value::Number(digits, _) => digits.clone(),
        Value::SingleQuotedString(text) => quoted(text, '\''),
        // The binder accepts these other strings only after ESCAPE.
        Value::DoubleQuotedString(text) => quoted(text, '"'),
        Value::NationalStringLiteral(text) => format!("N'{text}'"),
        Value::HexStringLiteral(text) => format!("X'{text}'"),
        Value::DollarQuotedString(string) => {
            let tag = string.tag.as_deref().unwrap_or_default();
            format!("${tag}${}${tag}$", string.value)
        }
        refused => refused.to_string(),
    }
}

/// Puts `text` in quotes, and doubles a quote inside it. Quotes that look escaped already stay as they are: a pair of
/// them, and any that follow a backslash.
pub fn quoted(text: &str, quote: char) -> String {
    let mut out = String::from(quote);
    let mut characters = text.chars().peekable();
    let mut follows_backslash = false;
    while let Some(character) = characters.next() {
        out.push(character);
        if character != quote {
            follows_backslash = character == '\\';
        } else if !follows_backslash {
            characters.next_if_eq(&quote);
            out.push(quote);
        }
    }
    out.push(quote);
    out
}
