//! `${VAR}`, `${VAR:-default}` and `${file:PATH}` inside values. It runs after parsing, so what they hold is never YAML.

use std::path::Path;

use pipeline_api::{Node, Problem, Severity, Value};

use super::yaml::read_text;

pub struct Expander<'a> {
    pub folder: &'a Path,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// How bad a missing value is. Offline checks do without secrets.
    pub missing: Severity,
}

impl Expander<'_> {
    pub fn expand(&self, node: &mut Node, problems: &mut Vec<Problem>) {
        match &mut node.value {
            Value::Text { text, .. } if text.contains("${") => {
                node.value =
                    self.expand_text(text).map(|text| Value::Text { text, expanded: true }).unwrap_or_else(|problem| {
                        problems.push(problem.at(node.place));
                        Value::Unresolved(text.clone())
                    });
            }
            Value::List(items) => items.iter_mut().for_each(|item| self.expand(item, problems)),
            Value::Map(entries) => entries.iter_mut().for_each(|entry| self.expand(&mut entry.node, problems)),
            _ => {}
        }
    }

    fn expand_text(&self, mut text: &str) -> Result<String, Problem> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                expanded.extend([before, "${"]);
                text = after;
            } else {
                let reference;
                (reference, text) = after.split_once('}').ok_or_else(malformed)?;
                expanded.extend([before, &self.look_up(reference)?]);
            }
        }
        Ok(expanded + text)
    }

    fn look_up(&self, reference: &str) -> Result<String, Problem> {
        let missing = |message, fix| Problem { severity: self.missing, ..Problem::error(message).fix(fix) };
        if let Some(path) = reference.strip_prefix("file:") {
            let path = self.folder.join(path);
            let unreadable =
                |cause| missing(format!("cannot read {}: {cause}", path.display()), "check the path".to_owned());
            return Ok(read_text(&path).map_err(unreadable)?.trim_end_matches(['\r', '\n']).to_owned());
        }
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
        let is_name =
            !name.is_empty() && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if !is_name || default.is_some_and(|default| default.contains("${")) {
            return Err(malformed());
        }
        // As in a shell, the default also stands in for an empty value.
        let value = (self.variable)(name).filter(|value| !value.is_empty() || default.is_none());
        value.or(default.map(str::to_owned)).ok_or_else(|| {
            missing(
                format!("environment variable {name} is not set"),
                format!("set it, or write `${{{name}:-default}}`"),
            )
        })
    }
}

/// What stands between the braces of each.
pub fn references(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.match_indices("${").filter(|(at, _)| !text[..*at].ends_with('$'));
    starts.filter_map(|(at, _)| Some(text[at + 2..].split_once('}')?.0))
}

/// The value may be a password that happens to hold `${`, so it is not shown.
fn malformed() -> Problem {
    Problem::error("this value has a `${` that starts no reference")
        .fix("write ${NAME}, ${NAME:-default} or ${file:PATH}; for the characters themselves, write $${")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("secret"), "\u{feff}p#ss ${X}\r\n").unwrap();
        let variable = |name: &str| {
            [("A", "a: ${B}"), ("EMPTY", "")].iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Expander { folder: folder.path(), variable: &variable, missing: Severity::Error }
            .expand_text(text)
            .map_err(|problem| problem.message)
    }

    #[test]
    fn references_expand_once() {
        assert_eq!(expand("<${A}|${NO:-d:e}|${EMPTY:-f}|${EMPTY}>").unwrap(), "<a: ${B}|d:e|f|>");
        assert_eq!(expand("${file:secret}").unwrap(), "p#ss ${X}");
        assert_eq!(expand("pa$$word $${A} $A").unwrap(), "pa$$word ${A} $A");
    }

    #[test]
    fn what_is_missing_is_named_and_what_is_malformed_is_not_shown() {
        assert_eq!(expand("${NO}").unwrap_err(), "environment variable NO is not set");
        assert!(expand("${file:absent}").unwrap_err().contains("absent"));
        for text in ["hunter${2", "${hunter 2}", "${A:-${hunter}}"] {
            assert!(!expand(text).unwrap_err().contains("hunter"));
        }
    }
}
