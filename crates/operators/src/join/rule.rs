//! A `join` block as it is read from the file.

use pipeline_api::{Options, Problem};
use pipeline_expressions::{Dialect, Item, Scope, Sql, Syntax, parse_expression, parse_list};

use super::compile::compile;
use super::{LEFT, RIGHT};
use crate::help;
use crate::rule::{CompiledRule, EventTimeUse, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::time::{read_length, read_length_or_zero};
use crate::transform::Rule;

pub const TYPE: OperatorType = OperatorType { key: "join", filter_key: "filter", stores_rows: true, read };

pub struct JoinRule {
    pub kind: JoinKind,
    pub join_type: JoinType,
    pub key: Sql<Vec<Syntax>>,
    pub on: Option<Sql<Syntax>>,
    /// See [`InputRule::alias`].
    pub aliases: [Option<String>; 2],
}

/// Lengths of time are in microseconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JoinKind {
    Table {
        ttl: Option<i64>,
    },
    /// How long before and after a left row a right row may be.
    Interval {
        before: i64,
        after: i64,
    },
    AsOfEvent,
    AsOfArrival,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JoinType {
    Inner,
    Left,
    Full,
}

impl JoinType {
    /// Whether a row of this side that has no match is a result by itself.
    pub(super) fn keeps_unmatched(self, side: usize) -> bool {
        matches!((self, side), (Self::Full, _) | (Self::Left, LEFT))
    }
}

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::JOIN);
    let left = InputRule::read_with_alias(options, "left", "left-late-table");
    let right = InputRule::read_with_alias(options, "right", "right-late-table");
    let types = [("inner", JoinType::Inner), ("left", JoinType::Left), ("full", JoinType::Full)];
    let join_type = options.choice("type", &types).unwrap_or(JoinType::Inner);
    let key = dialect.read(options.require("key", "id = order_id"), "key", parse_list);
    let on = dialect.read(options, "on", parse_expression);
    let mut problems = Vec::new();
    on.iter().for_each(|on| drop(on.report(Scope::open(dialect.zone).compile_condition(&on.value), &mut problems)));
    problems.into_iter().for_each(|problem| options.push(problem));

    let kind = read_kind(options);
    if join_type == JoinType::Full && !matches!(kind, JoinKind::Table { .. }) {
        let problem = Problem::error("only a table join can be `full`");
        options.report("type", problem.fix("make it `left`, or remove `before`, `after` and `as-of`"));
    }
    let aliases = [&left, &right].map(|input| input.as_ref().and_then(|input| input.alias.clone()));
    let key = key.filter(|_| on.is_some() == options.has("on"));
    let rule = key.map(|key| JoinRule { kind, join_type, key, on, aliases });
    OwnOptions { inputs: vec![left, right], rule: rule.map(|rule| Box::new(rule) as _) }
}

fn read_kind(options: &mut Options) -> JoinKind {
    let [before, after] = ["before", "after"].map(|key| read_length_or_zero(options, key).unwrap_or(0));
    let as_of = options.choice("as-of", &[("event", JoinKind::AsOfEvent), ("arrival", JoinKind::AsOfArrival)]);
    let ttl = read_length(options, "ttl");

    let interval_key = ["before", "after"].into_iter().find(|key| options.has(key));
    let given = Vec::from_iter(interval_key.into_iter().chain(["as-of", "ttl"]).filter(|key| options.has(key)));
    if let [first, second, ..] = given[..] {
        let problem = Problem::error(format!("`{first}` and `{second}` are of different kinds of join"));
        options.report(second, problem.fix("remove one of them"));
    }
    match (interval_key, as_of) {
        (Some(_), _) => JoinKind::Interval { before, after },
        (None, Some(as_of)) => as_of,
        (None, None) => JoinKind::Table { ttl },
    }
}

impl OperatorRule for JoinRule {
    fn event_time_use(&self) -> EventTimeUse {
        match self.kind {
            JoinKind::Interval { .. } | JoinKind::AsOfEvent => EventTimeUse::Required,
            JoinKind::Table { ttl: Some(_) } | JoinKind::AsOfArrival => EventTimeUse::Optional,
            JoinKind::Table { ttl: None } => EventTimeUse::Unused,
        }
    }

    /// Of the table joins, only one of windows' results has an event time.
    fn gives_event_time(&self) -> bool {
        !matches!(self.kind, JoinKind::Table { ttl: Some(_) })
    }

    fn is_recomputable(&self) -> bool {
        self.kind == JoinKind::Table { ttl: None }
    }

    fn groups(&self) -> &[Item] {
        &[]
    }

    /// The results count too, since they decide which columns are stored.
    fn state_recipe(&self, results: &Rule) -> String {
        let is_left = self.join_type.keeps_unmatched(LEFT);
        let kind = match self.kind {
            JoinKind::Interval { before, after } => format!("{before} {after}"),
            JoinKind::Table { ttl } => format!("table {} {}", self.join_type.keeps_unmatched(RIGHT), ttl.unwrap_or(0)),
            JoinKind::AsOfEvent => "as of event".to_owned(),
            JoinKind::AsOfArrival => "as of arrival".to_owned(),
        };
        let key: Vec<String> = self.key.value.iter().map(Syntax::canonical).collect();
        let mut recipe = format!("join {is_left} {kind};{};{}", key.join(","), results.recipe());
        if let Some(on) = &self.on {
            recipe += &format!(";on {}", on.value.canonical());
        }
        for (side, alias) in self.aliases.iter().enumerate() {
            recipe.extend(alias.iter().map(|alias| format!(";{side} as {alias}")));
        }
        recipe
    }

    fn results_recipe(&self, _: &Rule) -> String {
        String::new()
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        compile(self, context)
    }
}
