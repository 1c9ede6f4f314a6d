//! Debezium writes a placeholder for a large PostgreSQL value that an update has left alone.

/// Debezium's default `unavailable.value.placeholder`.
const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// Its bytes, in base64 and in hexadecimal, and the UUID that is made of them.
const OTHER_FORMS: [&str; 3] = [
    "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    "5f5f646562657a69756d5f756e617661696c61626c655f76616c7565",
    "b68a35a7-17ad-35b3-af2a-ae46edb4545a",
];

/// Whether a value's JSON is the placeholder, in the form that it has for any type.
#[inline]
pub fn is_placeholder(json: &str) -> bool {
    (PLACEHOLDER.len()..200).contains(&json.len()) && has_form_of_placeholder(json)
}

fn has_form_of_placeholder(json: &str) -> bool {
    let inner = json.trim_matches(['[', ']', '{', '}', '"', '\\']);
    if inner == PLACEHOLDER || OTHER_FORMS.contains(&inner) {
        return true;
    }
    if inner.starts_with(PLACEHOLDER) && inner.ends_with(PLACEHOLDER) {
        // An hstore maps the placeholder to itself.
        return inner.replace(PLACEHOLDER, "").chars().all(|character| "\"\\:".contains(character));
    }
    // An array of integers has one for each byte.
    json.starts_with("[95,95,")
        && serde_json::from_str::<Vec<u8>>(json).is_ok_and(|bytes| bytes == PLACEHOLDER.as_bytes())
}
