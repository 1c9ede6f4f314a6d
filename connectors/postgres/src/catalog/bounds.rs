//! Reads the bound of a partition, as `pg_get_expr` prints it.

use pipeline_api::{Span, ValueSet, calendar};
use serde::Deserialize;

/// The types of partition key whose values the pipeline compares just as the server does.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    Integer,
    Time,
    Text,
}

/// The values that a partition takes. Returns `None` for a bound that names none, such as `DEFAULT`, or that takes NULL.
pub fn values(bound: &str, key_type: KeyType) -> Option<ValueSet> {
    if let Some(list) = bound.strip_prefix("FOR VALUES IN (") {
        let items = list_items(list.strip_suffix(')')?)?;
        return match key_type {
            KeyType::Integer => {
                items.iter().map(|item| item.parse().ok()).collect::<Option<_>>().map(ValueSet::integers)
            }
            KeyType::Text => Some(ValueSet::Texts(items)),
            KeyType::Time => None,
        };
    }

    let (from, until) = bound.strip_prefix("FOR VALUES FROM (")?.strip_suffix(')')?.split_once(") TO (")?;
    let (from, until) = (from.trim_matches('\''), until.trim_matches('\''));
    match key_type {
        KeyType::Integer => span(from, until, |text| text.parse().ok()).map(ValueSet::IntegerSpan),
        KeyType::Time => span(from, until, parse_time).map(ValueSet::TimeSpan),
        KeyType::Text => None,
    }
}

fn span(from: &str, until: &str, parse: fn(&str) -> Option<i64>) -> Option<Span> {
    let from = if matches!(from, "MINVALUE" | "-infinity") { None } else { Some(parse(from)?) };
    let until = if matches!(until, "MAXVALUE" | "infinity") { None } else { Some(parse(until)?) };
    Some(Span { from, until })
}

fn parse_time(text: &str) -> Option<i64> {
    let (clock, offset) = calendar::parse_timestamp(text.as_bytes())?;
    Some(clock - offset.unwrap_or(0))
}

/// The items of a list such as `1, 'it''s'`. Returns `None` if one is NULL.
fn list_items(mut rest: &str) -> Option<Vec<String>> {
    let mut items = Vec::new();
    while !rest.is_empty() {
        // A comma ends an item only after an even number of quotes.
        let mut is_quoted = false;
        let end = rest.find(|character| {
            is_quoted ^= character == '\'';
            character == ',' && !is_quoted
        });
        let (item, after) = rest.split_at(end.unwrap_or(rest.len()));
        rest = after.trim_start_matches([',', ' ']);

        match item.strip_prefix('\'') {
            Some(quoted) => items.push(quoted.strip_suffix('\'')?.replace("''", "'")),
            None if item == "NULL" => return None,
            None => items.push(item.to_owned()),
        }
    }
    Some(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_becomes_a_span() {
        let integers = values("FOR VALUES FROM (MINVALUE) TO ('-5')", KeyType::Integer);
        assert_eq!(integers, Some(ValueSet::IntegerSpan(Span { from: None, until: Some(-5) })));
        let times = values("FOR VALUES FROM ('1970-01-02') TO ('1970-01-02 00:00:01+00')", KeyType::Time);
        assert_eq!(times, Some(ValueSet::TimeSpan(Span { from: Some(86_400_000_000), until: Some(86_401_000_000) })));
    }

    #[test]
    fn a_list_keeps_quotes_and_commas_as_text() {
        let texts = values("FOR VALUES IN ('a, b', 'it''s', 'NULL', '')", KeyType::Text);
        assert_eq!(texts, Some(ValueSet::Texts(["a, b", "it's", "NULL", ""].map(String::from).into())));
    }

    #[test]
    fn other_bounds_name_no_values() {
        assert_eq!(values("DEFAULT", KeyType::Integer), None);
        assert_eq!(values("FOR VALUES WITH (modulus 4, remainder 1)", KeyType::Integer), None);
        assert_eq!(values("FOR VALUES IN ('a', NULL)", KeyType::Text), None);
        assert_eq!(values("FOR VALUES FROM ('a') TO ('b')", KeyType::Text), None);
        assert_eq!(values("FOR VALUES FROM ('0044-03-15 BC') TO (MAXVALUE)", KeyType::Time), None);
    }
}
