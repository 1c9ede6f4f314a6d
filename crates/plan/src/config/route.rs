//! The `route` blocks, which give tables the ids that sinks know them by.

use pipeline_api::{Options, Place, Problem, TableId};
use regex::Regex;

use super::help;

/// This character stands for a dot inside a name while the parts of an id are joined into one text.
const INNER_DOT: &str = "\u{e000}";

#[derive(Clone)]
pub struct Route {
    /// The `source-table` pattern as it was written.
    pub text: String,
    pub place: Place,
    /// As in Flink CDC, and unlike other table patterns, this matches the whole id, and letter case counts.
    regex: Regex,
    /// The `sink-table`, which may refer to the pattern's groups or hold `symbol`.
    target: String,
    /// The `replace-symbol`, which stands for the table's own name in `target`.
    symbol: Option<String>,
    /// The file promises that no two of the tables which this route merges have a key in common.
    pub has_disjoint_keys: bool,
}

impl Route {
    pub fn read(options: &mut Options) -> Option<Self> {
        options.explain(help::ROUTE);
        let source = options.require("source-table", r"public.\.*").written("source-table");
        let target = options.require("sink-table", "shop.orders").text("sink-table");
        let symbol = options.text("replace-symbol");
        let has_disjoint_keys = options.flag("keys-disjoint").unwrap_or(false);
        options.node("description");
        let source = source.filter(|source| !source.is_unresolved)?;
        let target = target?;

        let Ok(regex) = to_regex(&source.text) else {
            let fix = r"write patterns such as `public.orders, shard_(\d+).\.*`, with `\.` for any character";
            options.push(Problem::error("`source-table` is not a table pattern").at(source.place).fix(fix));
            return None;
        };
        let route = Self { text: source.text, place: source.place, regex, target, symbol, has_disjoint_keys };
        if let Some(problem) = route.target_problem() {
            options.report("sink-table", problem);
            return None;
        }
        Some(route)
    }

    fn target_problem(&self) -> Option<Problem> {
        if TableId::parse(&self.target).is_none() {
            let problem = Problem::error("`sink-table` is not a table's id");
            return Some(problem.fix("write one to three names with dots between them"));
        }
        if let Some(symbol) = &self.symbol {
            if self.target.contains(symbol) {
                return None;
            }
            let problem = Problem::error("`sink-table` does not hold the `replace-symbol`");
            return Some(problem.fix("add it there, or remove the symbol"));
        }
        if self.target.contains("<>") {
            let problem = Problem::error("`sink-table` holds `<>`, and nothing replaces it").about("<>");
            return Some(problem.fix("add `replace-symbol: <>`"));
        }

        let group = segments(&self.target).filter_map(|segment| segment.group).max()?;
        if group < self.regex.captures_len() {
            return None;
        }
        let problem = Problem::error(format!("`source-table` has no group for `${group}`")).about(format!("${group}"));
        Some(problem.fix("put that part of the pattern in parentheses"))
    }

    /// The table's id after this route, or `None` if the route does not match. An error holds a result that is no id.
    pub fn apply(&self, id: &TableId) -> Option<Result<TableId, String>> {
        let parts: Vec<String> = id.parts().iter().map(|part| part.replace('.', INNER_DOT)).collect();
        let dotted = parts.join(".");
        let captures = self.regex.captures(&dotted)?;

        let captured = |group: Option<usize>| Some(captures.get(group?)?.as_str());
        let target: String = match &self.symbol {
            Some(symbol) => self.target.replace(symbol, parts.last()?),
            None => segments(&self.target)
                .flat_map(|segment| [segment.text, captured(segment.group).unwrap_or("")])
                .collect(),
        };

        if TableId::parse(&target).is_none() {
            return Some(Err(target.replace(INNER_DOT, ".")));
        }
        Some(Ok(TableId::new(target.trim().split('.').map(|part| part.replace(INNER_DOT, ".")))))
    }
}

/// Compiles Flink CDC's patterns, in which a dot separates names and `\.` stands for any character.
fn to_regex(patterns: &str) -> Result<Regex, regex::Error> {
    let swap_dots =
        |pattern: &str| pattern.trim().split(r"\.").map(|part| part.replace('.', r"\.")).collect::<Vec<_>>().join(".");
    let alternatives = patterns.split(',').map(swap_dots).collect::<Vec<_>>().join("|");
    // The alternatives are compiled alone first, so that `a)|(b` cannot escape the anchors.
    Regex::new(&alternatives)?;
    Regex::new(&format!("^(?:{alternatives})$"))
}

/// Plain text of a `sink-table`, and the number of the `$1`, `$2` or the like that follows it.
struct Segment<'a> {
    text: &'a str,
    group: Option<usize>,
}

fn segments(target: &str) -> impl Iterator<Item = Segment<'_>> {
    let mut rest = Some(target);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let Some(at) = text.as_bytes().windows(2).position(|pair| pair[0] == b'$' && pair[1].is_ascii_digit()) else {
            return Some(Segment { text, group: None });
        };
        rest = Some(&text[at + 2..]);
        Some(Segment { text: &text[..at], group: Some(usize::from(text.as_bytes()[at + 1] - b'0')) })
    })
}
