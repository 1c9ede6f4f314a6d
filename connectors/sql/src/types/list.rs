//! Arrays in PostgreSQL's text, which [`pipeline_api::text::value`] writes too.

/// The elements of an array, with `None` for NULL. Returns `None` unless it has one dimension that starts at 1.
pub fn parse(text: &str) -> Option<Vec<Option<String>>> {
    let mut rest = text.strip_prefix('{')?.strip_suffix('}')?;
    let mut elements = Vec::new();
    while !rest.is_empty() {
        let (element, after) = match rest.strip_prefix('"') {
            Some(quoted) => parse_quoted(quoted).map(|(element, after)| (Some(element), after))?,
            None if rest.starts_with('{') => return None,
            None => {
                let (element, after) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
                (Some(element.trim().to_owned()).filter(|element| !element.eq_ignore_ascii_case("NULL")), after)
            }
        };
        elements.push(element);
        rest = if after.is_empty() { after } else { after.strip_prefix(',')? };
    }
    Some(elements)
}

/// Returns the element, and the text after its closing quote.
fn parse_quoted(text: &str) -> Option<(String, &str)> {
    let mut element = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '"' => return Some((element, characters.as_str())),
            '\\' => element.push(characters.next()?),
            character => element.push(character),
        }
    }
}

pub fn write(elements: &[Option<String>]) -> String {
    let quote = |element: &Option<String>| match element {
        Some(text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        None => "NULL".to_owned(),
    };
    format!("{{{}}}", Vec::from_iter(elements.iter().map(quote)).join(","))
}
