//! Expands `${VAR}`, `${VAR:-default}` and `${file:PATH}` inside values.
//!
//! This runs after parsing, so what a reference gives is never read as YAML.

use std::path::Path;

use pipeline_api::{Node, Problem, Severity, Value};

use super::yaml::read_text;

pub struct Expander<'a> {
    pub folder: &'a Path,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// The severity of a reference that has no value. It is low for offline checks, which do without secrets.
    pub missing: Severity,
}

impl Expander<'_> {
    pub fn expand(&self, node: &mut Node, problems: &mut Vec<Problem>) {
        match &mut node.value {
            Value::Text { text, .. } if text.contains("${") => {
                node.value = match self.expand_text(text) {
                    Ok(text) => Value::Text { text, expanded: true },
                    Err(problem) => {
                        problems.push(problem.at(node.place));
                        Value::Unresolved(text.clone())
                    }
                };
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
                // `$${` stands for the characters `${`.
                expanded.extend([before, "${"]);
                text = after;
            } else {
                let (reference, rest) = after.split_once('}').ok_or_else(malformed)?;
                expanded.extend([before, &self.look_up(reference)?]);
                text = rest;
            }
        }
        Ok(expanded + text)
    }

    fn look_up(&self, reference: &str) -> Result<String, Problem> {
        if let Some(path) = reference.strip_prefix("file:") {
            return self.read_file(path);
        }
        match reference.split_once(":-") {
            Some((name, default)) => self.read_variable(name, Some(default)),
            None => self.read_variable(reference, None),
        }
    }

    fn read_file(&self, path: &str) -> Result<String, Problem> {
        let path = self.folder.join(path);
        match read_text(&path) {
            Ok(text) => Ok(text.trim_end_matches(['\r', '\n']).to_owned()),
            Err(cause) => {
                Err(self.missing_value(format!("cannot read {}: {cause}", path.display())).fix("check the path"))
            }
        }
    }

    fn read_variable(&self, name: &str, default: Option<&str>) -> Result<String, Problem> {
        let is_name =
            !name.is_empty() && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if !is_name || default.is_some_and(|default| default.contains("${")) {
            return Err(malformed());
        }

        match ((self.variable)(name), default) {
            // As in a shell, the default also stands in for an empty value.
            (Some(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
            (Some(value), _) => Ok(value),
            (None, Some(default)) => Ok(default.to_owned()),
            (None, None) => {
                let problem = self.missing_value(format!("environment variable {name} is not set"));
                Err(problem.fix(format!("set it, or write `${{{name}:-default}}`")))
            }
        }
    }

    fn missing_value(&self, message: String) -> Problem {
        Problem { severity: self.missing, ..Problem::error(message) }
    }
}

/// The text between the braces of each reference in a value.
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
