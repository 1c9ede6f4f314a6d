//! Reads and compiles a `top` block.

use pipeline_api::{ChangeMode, Column, ColumnType, Options};
use pipeline_expressions::{Dialect, Item, OrderTerm, Scope, Sql, parse_order};

use super::operator::{Rows, Top};
use super::order::{Direction, Order};
use crate::help;
use crate::operator::{Argument, ArgumentUse, InputSpec, KeyPart, Payload, RowLayout, TablePayload};
use crate::rule::{CompiledRule, EventTimeUse, Groups, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::TimeDomain;
use crate::transform::{Rule, canonical_items};

pub const TYPE: OperatorType = OperatorType { key: "top", filter_key: "filter", stores_rows: true, read };

/// A change may move every row of its group.
const MAX_LIMIT: u64 = 10_000;
const RANK_COLUMN: &str = "rank";

pub struct TopRule {
    pub groups: Groups,
    pub order: Sql<Vec<OrderTerm>>,
    pub limit: usize,
}

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::TOP);
    let input = InputRule::read(options, "source-table", "late-table");
    let groups = Groups::read(options, "group-by", dialect);
    let order = dialect.read(options.require("order-by", "revenue DESC"), "order-by", parse_order);
    let limit = options.require("limit", "10").number("limit", 1..=MAX_LIMIT);
    let rule = || Some(Box::new(TopRule { groups: groups?, order: order?, limit: limit? as usize }) as _);
    OwnOptions { inputs: vec![input], rule: rule() }
}

impl OperatorRule for TopRule {
    fn event_time_use(&self) -> EventTimeUse {
        EventTimeUse::Optional
    }

    fn gives_event_time(&self) -> bool {
        true
    }

    fn is_recomputable(&self) -> bool {
        true
    }

    fn groups(&self) -> &[Item] {
        self.groups.items()
    }

    /// The results count too, since they decide which columns are stored.
    fn state_recipe(&self, results: &Rule) -> String {
        let term =
            |term: &OrderTerm| format!("{} {} {}", term.value.canonical(), term.is_descending, term.has_nulls_first);
        let order = Vec::from_iter(self.order.value.iter().map(term)).join(",");
        format!("top {};{};{order};{}", self.limit, canonical_items(self.groups()), results.recipe())
    }

    fn results_recipe(&self, _: &Rule) -> String {
        String::new()
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        let scope = Scope::new(context.zone, &context.inputs.first()?.schema.columns);
        let groups = self.groups.compile(&scope, context.problems);
        let mut arguments = Vec::new();
        let mut directions = Vec::new();
        for OrderTerm { value, is_descending, has_nulls_first } in &self.order.value {
            let compiled = scope.compile_rank(value);
            let name = value.as_column().unwrap_or("order-by").to_owned();
            let expression = self.order.report(compiled, context.problems)?;
            arguments.push(Argument { name, expression, usage: ArgumentUse::Rank });
            directions.push(Direction { is_descending: *is_descending, has_nulls_first: *has_nulls_first });
        }
        let order = Order::Arguments(directions);
        Ranking { scope, groups: groups?, arguments, order, limit: self.limit, has_rank: true }.compile(context)
    }
}

/// The first rows of each group of the only input.
pub(crate) struct Ranking {
    pub scope: Scope,
    pub groups: Vec<KeyPart>,
    pub arguments: Vec<Argument>,
    pub order: Order,
    pub limit: usize,
    /// Otherwise the limit is 1, and the groups alone are the key.
    pub has_rank: bool,
}

impl Ranking {
    pub fn compile(self, context: &mut RuleContext) -> Option<CompiledRule> {
        let Self { scope, groups, arguments, order, limit, has_rank } = self;
        let input = context.inputs.first()?;
        let layout = RowLayout::new(input.schema, &groups);
        let (mut columns, mut key) = (layout.columns.clone(), layout.groups.clone());
        if has_rank {
            key.push(columns.len());
            let id = Column::id_by_name(Column::FIRST_DERIVED_ID, RANK_COLUMN, &columns);
            columns.push(Column::new(id, RANK_COLUMN, ColumnType::Int64, false));
        }

        let is_by_window = input.time_marks.iter().any(|mark| layout.groups.contains(&mark.column));
        let rows = match input.change_mode {
            ChangeMode::Appends if is_by_window => Rows::OfWindows,
            ChangeMode::Appends => Rows::Inserted,
            _ if input.schema.key.is_empty() => Rows::ByValue,
            _ => Rows::ByKey,
        };
        let payload = TablePayload { arguments, is_keyed: rows == Rows::ByKey, ..TablePayload::default() };
        Some(CompiledRule {
            inputs: vec![InputSpec {
                retracts: input.change_mode != ChangeMode::Appends,
                time: input.time.map(|_| TimeDomain::Event),
                clock: scope.clock.clone(),
                key: groups,
                payload: Payload::Table(payload),
            }],
            schema: context.result_schema(columns, key)?,
            change_mode: if rows == Rows::OfWindows { ChangeMode::Appends } else { ChangeMode::Changes },
            qualified_names: Vec::new(),
            time_marks: input.time_marks.to_vec(),
            operator: BoxedOperator::new(Top::new(layout, order, limit, has_rank, rows)),
        })
    }
}
