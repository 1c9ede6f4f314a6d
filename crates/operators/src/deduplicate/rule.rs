//! Reads and compiles a `deduplicate` block.

use pipeline_api::{ChangeMode, Options, Problem};
use pipeline_expressions::{Dialect, Item, Scope};

use super::operator::Deduplicate;
use crate::help;
use crate::operator::{InputSpec, Payload, RowLayout, TablePayload};
use crate::rule::{CompiledRule, EventTimeUse, Groups, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::{TimeDomain, read_length};
use crate::top::{Order, Ranking};
use crate::transform::{Rule, canonical_items};

pub const TYPE: OperatorType = OperatorType { key: "deduplicate", filter_key: "filter", stores_rows: true, read };

pub struct DeduplicateRule {
    pub key: Groups,
    pub keep: Keep,
    /// How long after the row that is kept its key is forgotten, in microseconds.
    pub ttl: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keep {
    First,
    Last,
}

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::DEDUPLICATE);
    let input = InputRule::read(options, "source-table", "late-table");
    let key = Groups::read(options.require("key", "id"), "key", dialect);
    let keep = options.choice("keep", &[("first", Keep::First), ("last", Keep::Last)]).unwrap_or(Keep::First);
    let ttl = read_length(options, "ttl");
    OwnOptions { inputs: vec![input], rule: key.map(|key| Box::new(DeduplicateRule { key, keep, ttl }) as _) }
}

impl OperatorRule for DeduplicateRule {
    fn event_time_use(&self) -> EventTimeUse {
        EventTimeUse::Optional
    }

    fn gives_event_time(&self) -> bool {
        true
    }

    fn is_recomputable(&self) -> bool {
        self.ttl.is_none()
    }

    fn groups(&self) -> &[Item] {
        self.key.items()
    }

    /// The results count too, since they decide which columns are stored.
    fn state_recipe(&self, results: &Rule) -> String {
        let (keeps_last, ttl) = (self.keep == Keep::Last, self.ttl.unwrap_or(0));
        format!("deduplicate {keeps_last} {ttl};{};{}", canonical_items(self.groups()), results.recipe())
    }

    fn results_recipe(&self, _: &Rule) -> String {
        String::new()
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        let input = context.inputs.first()?;
        let scope = Scope::new(context.zone, &input.schema.columns);
        let groups = self.key.compile(&scope, context.problems)?;
        if input.change_mode != ChangeMode::Appends {
            self.check_can_retract(context)?;
            let order = Order::Time { is_descending: self.keep == Keep::Last };
            return Ranking { scope, groups, arguments: Vec::new(), order, limit: 1, has_rank: false }.compile(context);
        }

        let layout = RowLayout::new(input.schema, &groups);
        // A key that has been forgotten can come again.
        let (key, change_mode) = match (self.keep, self.ttl) {
            (Keep::First, None) => (layout.groups.clone(), ChangeMode::Appends),
            (Keep::First, Some(_)) => (Vec::new(), ChangeMode::Appends),
            (Keep::Last, None) => (layout.groups.clone(), ChangeMode::Changes),
            (Keep::Last, Some(_)) => (layout.groups.clone(), ChangeMode::Upserts),
        };
        let time = input.time.map(|_| TimeDomain::Event).or(self.ttl.map(|_| TimeDomain::Processing));
        let payload = Payload::Table(TablePayload::default());
        Some(CompiledRule {
            inputs: vec![InputSpec { retracts: false, time, clock: scope.clock.clone(), key: groups, payload }],
            schema: context.result_schema(layout.columns.clone(), key)?,
            change_mode,
            qualified_names: Vec::new(),
            time_marks: input.time_marks.to_vec(),
            operator: BoxedOperator::new(Deduplicate {
                layout,
                keep: self.keep,
                ttl: self.ttl,
                is_by_event: input.time.is_some(),
            }),
        })
    }
}

impl DeduplicateRule {
    /// When the row that is kept goes, the next one takes its place. That needs all rows, and an order of them.
    fn check_can_retract(&self, context: &mut RuleContext) -> Option<()> {
        let input = context.inputs.first()?;
        let (title, id) = (context.title, &input.schema.id);
        let problem = if input.time.is_none() {
            Problem::error(format!("{title} has no order to go by, since {id} has updates and no event time"))
                .fix(format!("add a `watermark` block with `source-table: {id}`, or use `top` with `limit: 1`"))
        } else if self.ttl.is_some() {
            Problem::error(format!("{title} cannot forget rows of {id}, which has updates or deletes"))
                .fix("remove `ttl`")
        } else {
            return Some(());
        };
        context.report(problem);
        None
    }
}
