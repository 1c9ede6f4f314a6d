//! Parses a file's text into a tree in which every key and value knows its place.

use std::fmt;
use std::io::Read;
use std::path::Path;

use pipeline_api::{Entry, Node, Place, Problem, Value};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned};

const LARGEST_FILE: u64 = 4 << 20;

/// Reads a text file of bounded size.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map_err(|cause| cause.to_string())?;
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err("it is larger than the limit of 4 MiB".to_owned());
    }
    // UTF-16 without a byte order mark can pass for UTF-8, but it is full of zero bytes.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or("it is not saved as UTF-8")?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())
}

/// The problem for an error of [`read_text`].
pub fn unreadable(cause: &str) -> Problem {
    Problem::error(format!("cannot read the file: {cause}"))
        .fix("check its path. It must be a text file of up to 4 MiB, in UTF-8")
}

pub fn parse(text: &str) -> Result<Node, Problem> {
    // A snippet would show the neighbouring lines, passwords included.
    let options = serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: true,
        reject_unsupported_tags: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
    };
    match serde_saphyr::from_str_with_options::<Spanned<Raw>>(text, options) {
        Ok(root) => Ok(node(root, text)),
        Err(error) => Err(syntax_problem(&error, text)),
    }
}

fn syntax_problem(error: &serde_saphyr::Error, text: &str) -> Problem {
    let place = place(error.location().unwrap_or(Location::UNKNOWN));
    if let Some(problem) = whitespace_problem(text, place) {
        return problem;
    }

    let line = text.lines().nth(place.line as usize - 1).unwrap_or_default();
    let may_hold_secret = ["password", "secret", "token", "jaas", "adls.", "sse.key"]
        .iter()
        .any(|word| line.to_lowercase().contains(word));
    let problem = if matches!(error, serde_saphyr::Error::DuplicateMappingKey { .. }) {
        let key = line.trim_start_matches([' ', '-']).split(':').next().unwrap_or_default();
        Problem::error(format!("`{key}` is given twice")).fix("remove one of them")
    } else if error.budget_breach().is_some() {
        Problem::error("the file is nested too deeply, or its aliases expand too far").fix("write it more plainly")
    } else if line.contains("projection: *") {
        Problem::error("YAML cannot start a value with a star").fix(r"write it as `\*`")
    } else if may_hold_secret {
        Problem::error("this is not valid YAML").fix("put the value in single quotes")
    } else {
        // The problem has a place of its own, so the parser's is cut off.
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let message = message.split(" at line ").next().unwrap_or_default();
        let fix = "check the indentation, and put a value in single quotes if it holds `: ` or starts with one of \
                   * & ! % @ [ { \"";
        Problem::error(format!("this is not valid YAML: {message:.200}")).fix(fix)
    };
    problem.at(place)
}

/// Finds a character that looks like a space and is none, near the place where the parser gave up.
fn whitespace_problem(text: &str, near: Place) -> Option<Problem> {
    let numbered_lines = || text.lines().zip(1..);

    // The parser places a tab at the value before it.
    for (line, number) in numbered_lines().skip(near.line as usize - 1).take(2) {
        if line.trim_start_matches(' ').starts_with('\t') {
            let problem = Problem::error("this line is indented with a tab").fix("indent with spaces");
            return Some(problem.at(Place { line: number, column: 1 }));
        }
    }
    for (line, number) in numbered_lines().take(near.line as usize + 1) {
        if line.contains('\u{a0}') {
            let problem = Problem::error("this line has a no-break space").fix("type a plain one");
            return Some(problem.at(Place { line: number, column: 1 }));
        }
    }
    None
}

fn place(location: Location) -> Place {
    Place { line: location.line().max(1), column: location.column().max(1) }
}

fn node(raw: Spanned<Raw>, text: &str) -> Node {
    let scalar = |text: &str| Value::Text { text: text.to_owned(), expanded: false };
    let value = match raw.value {
        Raw::Null => Value::Empty,
        Raw::Text(text) => scalar(&text),
        // The value is taken as it was written, because a password of 007 or 1.50 is not a number.
        Raw::Typed => text_at(raw.defined, text).map_or(Value::Empty, scalar),
        Raw::List(items) => Value::List(items.into_iter().map(|item| node(item, text)).collect()),
        Raw::Map(entries) => {
            let entry = |(key, value): (Spanned<String>, _)| Entry {
                key: key.value,
                place: place(key.defined),
                node: node(value, text),
            };
            Value::Map(entries.into_iter().map(entry).collect())
        }
    };
    Node { place: place(raw.defined), value }
}

fn text_at(location: Location, text: &str) -> Option<&str> {
    let span = location.span();
    let start = span.byte_offset()? as usize;
    let length = span.byte_len()? as usize;
    text.get(start..start + length)
}

/// A value as the parser gives it.
enum Raw {
    Null,
    Text(String),
    /// A number or a boolean.
    Typed,
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_typed {
    ($($method:ident: $ty:ty),*) => {
        $(fn $method<E: de::Error>(self, _: $ty) -> Result<Raw, E> {
            Ok(Raw::Typed)
        })*
    };
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value, a list or a block")
    }

    visit_typed!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E: de::Error>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}
