//! Table patterns, in Flink CDC's syntax: `,` separates patterns, `.` separates an id's parts, and each part is a regular
//! expression in which `\.` stands for any character.

use pipeline_core::TableId;
use regex::{Regex, RegexBuilder};

#[derive(Debug, Clone)]
pub struct Pattern {
    pub text: String,
    /// Each part as a regular expression's source.
    pub parts: Vec<String>,
    regexes: Vec<Regex>,
    /// Its first part stands for a source with a `table-id.prefix`, and not for a database that the ids leave out.
    names_prefix: bool,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self, String> {
        let mut parts = vec![String::new()];
        let mut characters = text.chars();
        while let (Some(character), Some(part)) = (characters.next(), parts.last_mut()) {
            match character {
                '.' => parts.push(String::new()),
                '\\' => match characters.next() {
                    Some('.') => part.push('.'),
                    escaped => part.extend(Some('\\').into_iter().chain(escaped)),
                },
                _ => part.push(character),
            }
        }
        if parts.iter().any(|part| part.starts_with('*')) {
            return Err(format!("in `{text}`, `*` repeats nothing; write `\\.*` for any name"));
        }
        if parts.len() > 3 || parts.iter().any(String::is_empty) {
            return Err(format!("`{text}` is not one to three names with dots between them"));
        }
        let compile = |part: &String| {
            // The part is compiled alone first, so that `a)|(b` cannot escape the anchors.
            let anchored = Regex::new(part).map(|_| format!("^(?:{part})$"));
            anchored.and_then(|regex| RegexBuilder::new(&regex).case_insensitive(true).build()).map_err(|error| {
                let cause = error.to_string();
                let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
                format!("in `{text}`, `{part}` is not a regular expression: {cause}")
            })
        };
        let regexes = parts.iter().map(compile).collect::<Result<_, _>>()?;
        Ok(Self { text: text.to_owned(), parts, regexes, names_prefix: false })
    }

    /// Parts are compared from the right. A pattern may have more parts than a database's id, never fewer.
    pub fn matches(&self, id: &TableId) -> bool {
        self.regexes.len() >= id.parts().len()
            && ((id.parts().len() > 1 && !self.names_prefix) || self.regexes.len() == id.parts().len())
            && self.regexes.iter().rev().zip(id.parts().iter().rev()).all(|(regex, part)| regex.is_match(part))
    }

    /// Compares an id of as many parts from the left, and leaves out its last part.
    pub fn matches_all_but_last(&self, id: &TableId) -> bool {
        self.regexes.iter().zip(id.namespace()).all(|(regex, part)| regex.is_match(part))
    }

    /// The id of this many parts that it names, if it has no wildcard.
    pub fn literal_id(&self, parts: usize) -> Option<TableId> {
        let parts = (self.parts.len().checked_sub(parts)?..self.parts.len()).map(|part| self.literal(part));
        parts.collect::<Option<Vec<_>>>().map(TableId::new)
    }

    /// The name in a part that has no wildcard.
    pub fn literal(&self, part: usize) -> Option<&str> {
        self.parts.get(part).map(String::as_str).filter(|part| !part.contains(|c| r"\.+*?()|[]{}^$".contains(c)))
    }

    pub fn is_literal(&self) -> bool {
        (0..self.parts.len()).all(|part| self.literal(part).is_some())
    }
}

/// The names that may stand before `public.orders` in a pattern, in a file with a list of sources.
#[derive(Debug, Clone, Default)]
pub struct FirstParts {
    /// The prefixes, and the databases of the sources that have one.
    pub prefixed: Vec<String>,
    /// The databases of the other sources.
    pub plain: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Selector(Vec<Pattern>);

impl Selector {
    pub fn parse(text: &str) -> Result<Self, String> {
        let patterns = text.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
        let patterns: Vec<_> = patterns.map(Pattern::parse).collect::<Result<_, _>>()?;
        if patterns.is_empty() { Err("it names no table".to_owned()) } else { Ok(Self(patterns)) }
    }

    /// A pattern whose first part is only that of sources with a prefix matches no shorter id, which is another source's.
    pub fn parse_beside(text: &str, first_parts: &FirstParts) -> Result<Self, String> {
        let mut selector = Self::parse(text)?;
        for pattern in &mut selector.0 {
            let matches_any = |names: &[String]| names.iter().any(|name| pattern.regexes[0].is_match(name));
            pattern.names_prefix = matches_any(&first_parts.prefixed) && !matches_any(&first_parts.plain);
        }
        Ok(selector)
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn patterns(&self) -> &[Pattern] {
        &self.0
    }

    pub fn matches(&self, id: &TableId) -> bool {
        self.0.iter().any(|pattern| pattern.matches(id))
    }

    /// Whether a pattern with no wildcard matches it.
    pub fn names_outright(&self, id: &TableId) -> bool {
        self.0.iter().any(|pattern| pattern.is_literal() && pattern.matches(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(selector: &str, id: &[&str]) -> bool {
        Selector::parse(selector).unwrap().matches(&TableId::new(id.iter().copied()))
    }

    #[test]
    fn parts_match_whole_from_the_right_in_any_case() {
        assert!(matches(r"shop_\d+.ord_\.*, crm.(lead|deal)", &["shop_12", "ORD_x"]));
        assert!(matches(r"shop_\d+.ord_\.*, crm.(lead|deal)", &["crm", "deal"]));
        assert!(matches("shop.public.t", &["public", "t"]));
        assert!(matches(r"public.a\.b", &["public", "a.b"]));
        assert!(!matches("public.t", &["public", "t2"]));
        assert!(!matches("t", &["public", "t"]));
        assert!(!matches(r"shop.\.*", &["alerts"]));
    }

    #[test]
    fn a_pattern_that_names_a_prefix_matches_only_the_ids_that_have_it() {
        let matched = |text: &str| {
            let prefixed = vec!["eu".to_owned(), "europe".to_owned()];
            let selector =
                Selector::parse_beside(text, &FirstParts { prefixed, plain: vec!["shop".to_owned()] }).unwrap();
            [&["eu", "public", "t"][..], &["public", "t"]].map(|id| selector.matches(&TableId::new(id.iter().copied())))
        };
        assert_eq!(matched("eu.public.t"), [true, false]);
        assert_eq!(matched("shop.public.t"), [false, true]);
        assert_eq!(matched("public.t"), [false, true]);
        assert_eq!(matched(r"\w+.public.t"), [true, true]);
        assert_eq!(matched("europe.public.t"), [false, false]);
    }

    #[test]
    fn a_shell_wildcard_gets_the_right_spelling() {
        assert!(Selector::parse("shop.public.*").unwrap_err().contains(r"`\.*`"));
        assert!(Selector::parse("shop.a)|(b").unwrap_err().contains("not a regular expression"));
    }
}
