//! JSON as a database stores it: with its members sorted, and each number by its value.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::number::Number;

/// This is MySQL's limit.
const DEEPEST: usize = 100;

/// An object's members, with any name that comes twice.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Gives equal values the same text. It fails for a value that the database would store as another.
pub fn normalize(text: &str, has_exact_numbers: bool) -> Result<String, String> {
    write(parse(text)?, has_exact_numbers, 0)
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|_| "it is not JSON".to_owned())
}

fn write(value: &RawValue, has_exact_numbers: bool, depth: usize) -> Result<String, String> {
    let text = value.get();
    let inner = |value| write(value, has_exact_numbers, depth + 1);
    match text.as_bytes().first() {
        // PostgreSQL takes deeper values. They are compared as they are written.
        Some(b'{' | b'[') if depth >= DEEPEST && has_exact_numbers => Ok(text.to_owned()),
        Some(b'{' | b'[') if depth >= DEEPEST => Err(format!("it has more than {DEEPEST} levels")),
        Some(b'{') => {
            let mut members = BTreeMap::new();
            for (name, value) in parse::<Members>(text)?.0 {
                let name = serde_json::Value::from(name).to_string();
                if members.insert(name.clone(), format!("{name}:{}", inner(value)?)).is_some() {
                    return Err("one of its objects has a name twice".to_owned());
                }
            }
            Ok(format!("{{{}}}", Vec::from_iter(members.into_values()).join(",")))
        }
        Some(b'[') => {
            let items: Result<Vec<String>, String> = parse::<Vec<&RawValue>>(text)?.into_iter().map(inner).collect();
            Ok(format!("[{}]", items?.join(",")))
        }
        Some(b'"') => Ok(serde_json::Value::from(parse::<String>(text)?).to_string()),
        Some(b't' | b'f' | b'n') => Ok(text.to_owned()),
        _ => {
            let is_integer = text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok();
            let is_kept = |number: &Number| has_exact_numbers || is_integer || number.survives_as_float(false);
            let number = Number::parse(text).filter(is_kept).ok_or("one of its numbers would be rounded")?;
            Ok(number.to_string())
        }
    }
}
