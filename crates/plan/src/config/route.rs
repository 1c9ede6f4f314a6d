//! The `route` blocks, which give tables the ids that sinks know them by.

use pipeline_api::{Options, Place, Problem, TableId};
use regex::Regex;

/// Stands for a dot inside a name while an id is one text.
const INNER_DOT: &str = "\u{e000}";

#[derive(Clone)]
pub struct Route {
    pub text: String,
    pub place: Place,
    /// As in Flink CDC, and unlike other table patterns, it matches the whole id, and letter case counts.
    regex: Regex,
    target: String,
    symbol: Option<String>,
    pub has_disjoint_keys: bool,
}

fn to_regex(patterns: &str) -> Result<Regex, regex::Error> {
    let convert =
        |pattern: &str| pattern.trim().split(r"\.").map(|part| part.replace('.', r"\.")).collect::<Vec<_>>().join(".");
    let alternatives = patterns.split(',').map(convert).collect::<Vec<_>>().join("|");
    // Compiled alone first, so that `a)|(b` cannot escape the anchors.
    Regex::new(&alternatives).and_then(|_| Regex::new(&format!("^(?:{alternatives})$")))
}

/// The text between its `$1`, `$2` and so on, each with the number that follows it.
fn pieces(target: &str) -> impl Iterator<Item = (&str, Option<usize>)> {
    let mut rest = Some(target);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let Some(at) = text.as_bytes().windows(2).position(|pair| pair[0] == b'$' && pair[1].is_ascii_digit()) else {
            return Some((text, None));
        };
        rest = Some(&text[at + 2..]);
        Some((&text[..at], Some(usize::from(text.as_bytes()[at + 1] - b'0'))))
    })
}

impl Route {
    pub fn read(options: &mut Options) -> Option<Self> {
        let source = options.require("source-table", r"public.\.*").written("source-table");
        let target = options.require("sink-table", "shop.orders").text("sink-table");
        let symbol = options.text("replace-symbol");
        let has_disjoint_keys = options.flag("keys-disjoint").unwrap_or(false);
        options.node("description");
        let source = source.filter(|source| !source.is_unresolved)?;
        let target = target?;
        let Ok(regex) = to_regex(&source.text) else {
            let problem = Problem::error("`source-table` is not a table pattern").at(source.place);
            options.push(
                problem.fix(r"write patterns such as `public.orders, shard_(\d+).\.*`, with `\.` for any character"),
            );
            return None;
        };
        let problem = match (&symbol, pieces(&target).filter_map(|(_, group)| group).max()) {
            _ if TableId::parse(&target).is_none() => Problem::error("`sink-table` is not a table's id")
                .fix("write one to three names with dots between them"),
            (Some(symbol), _) if !target.contains(symbol) => {
                Problem::error("`sink-table` does not hold the `replace-symbol`")
                    .fix("add it there, or remove the symbol")
            }
            (None, _) if target.contains("<>") => Problem::error("`sink-table` holds `<>`, and nothing replaces it")
                .about("<>")
                .fix("add `replace-symbol: <>`"),
            (None, Some(group)) if group >= regex.captures_len() => {
                Problem::error(format!("`source-table` has no group for `${group}`"))
                    .about(format!("${group}"))
                    .fix("put that part of the pattern in parentheses")
            }
            _ => {
                return Some(Self { text: source.text, place: source.place, regex, target, symbol, has_disjoint_keys });
            }
        };
        options.report("sink-table", problem);
        None
    }

    /// `None` if it does not match. An error holds the text that is no id.
    pub fn apply(&self, id: &TableId) -> Option<Result<TableId, String>> {
        let parts: Vec<String> = id.parts().iter().map(|part| part.replace('.', INNER_DOT)).collect();
        let dotted = parts.join(".");
        let captures = self.regex.captures(&dotted)?;
        let group =
            |number: Option<usize>| number.and_then(|number| captures.get(number)).map_or("", |found| found.as_str());
        let target = match &self.symbol {
            Some(symbol) => self.target.replace(symbol, parts.last()?),
            None => pieces(&self.target).flat_map(|(text, number)| [text, group(number)]).collect(),
        };
        let parts = TableId::parse(&target).map(|_| target.trim().split('.').map(|part| part.replace(INNER_DOT, ".")));
        Some(parts.map(TableId::new).ok_or_else(|| target.replace(INNER_DOT, ".")))
    }
}
