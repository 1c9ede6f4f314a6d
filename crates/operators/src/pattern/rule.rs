//! A `pattern` block as it is read from the file.

use pipeline_api::{KeyKind, Options, Problem, did_you_mean};
use pipeline_expressions::{Dialect, Item, Sql, Syntax, parse_expression, parse_projection};

use super::compile::compile;
use super::sequence::{self, Element};
use crate::help;
use crate::rule::{CompiledRule, EventTimeUse, Groups, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::time::read_length;
use crate::transform::{Rule, canonical_items};

pub const TYPE: OperatorType = OperatorType { key: "pattern", filter_key: "filter", stores_rows: false, read };

pub struct PatternRule {
    pub groups: Groups,
    pub elements: Vec<Element>,
    /// For each element, its condition. One that has none takes any row.
    pub conditions: Vec<Option<Sql<Syntax>>>,
    pub measures: Sql<Vec<Item>>,
    /// A match's last row is less than this many microseconds after its first.
    pub within: Option<i64>,
    pub after_match: AfterMatch,
}

/// Where the next match of a group may start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AfterMatch {
    PastLastRow,
    ToNextRow,
}

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::PATTERN);
    let input = InputRule::read(options, "source-table", "late-table");
    let groups = Groups::read(options, "group-by", dialect);
    let elements = options.require("match", "F{3,} S").parsed("match", KeyKind::Text, sequence::parse);
    let conditions = read_conditions(options, dialect, elements.as_deref());
    let measures = dialect.read(options.require("measures", "S.id AS id"), "measures", parse_projection);
    if measures.iter().flat_map(|sql| &sql.value).any(|item| matches!(item, Item::All { .. })) {
        options.report("measures", Problem::error("`measures` cannot hold a plain `*`").fix("name each item"));
    }
    let within = read_length(options, "within");
    let choices = [("past-last-row", AfterMatch::PastLastRow), ("to-next-row", AfterMatch::ToNextRow)];
    let after_match = options.choice("after-match", &choices).unwrap_or(AfterMatch::PastLastRow);

    let rule = || {
        let (groups, elements, conditions, measures) = (groups?, elements?, conditions?, measures?);
        Some(Box::new(PatternRule { groups, elements, conditions, measures, within, after_match }) as _)
    };
    OwnOptions { inputs: vec![input], rule: rule() }
}

fn read_conditions(
    options: &mut Options,
    dialect: &Dialect,
    elements: Option<&[Element]>,
) -> Option<Vec<Option<Sql<Syntax>>>> {
    let example = "{F: NOT ok, S: ok}";
    let written = options.require("define", example).written_by_name("define", example)?;
    let names = Vec::from_iter(elements?.iter().map(|element| element.name.as_str()));
    let mut conditions = vec![None; names.len()];
    for (name, text) in written {
        let Some(index) = names.iter().position(|own| *own == name) else {
            let problem = Problem::error(format!("`define` has a variable `{name}` that `match` lacks"));
            options.report("define", problem.about(name).fix(did_you_mean(name, &names)));
            return None;
        };
        conditions[index] = Some(dialect.parse(options, "define", text, parse_expression)?);
    }
    Some(conditions)
}

impl OperatorRule for PatternRule {
    fn event_time_use(&self) -> EventTimeUse {
        EventTimeUse::Optional
    }

    fn gives_event_time(&self) -> bool {
        true
    }

    fn groups(&self) -> &[Item] {
        self.groups.items()
    }

    fn state_recipe(&self, _: &Rule) -> String {
        let element = |(element, condition): (&Element, &Option<Sql<Syntax>>)| {
            let condition = condition.as_ref().map(|sql| sql.value.canonical()).unwrap_or_default();
            format!("{} {condition}", element.canonical())
        };
        let elements = Vec::from_iter(self.elements.iter().zip(&self.conditions).map(element)).join(",");
        let items = canonical_items(self.groups().iter().chain(&self.measures.value));
        let overlaps = self.after_match == AfterMatch::ToNextRow;
        format!("pattern {overlaps} {};{elements};{items}", self.within.unwrap_or(0))
    }

    fn results_recipe(&self, results: &Rule) -> String {
        results.recipe()
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        compile(self, context)
    }
}
