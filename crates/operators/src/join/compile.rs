//! Compiles a join for its tables' columns as they are now, and picks the operator that runs it.

use std::collections::BTreeSet;

use pipeline_api::{ChangeMode, Column, ColumnType, Problem, TableSchema, Warning};

use super::as_of::AsOfJoin;
use super::condition::Condition;
use super::interval::IntervalJoin;
use super::pairing::{KEY_COLUMN, Pairing, ResultKey};
use super::rule::{JoinKind, JoinRule, JoinType};
use super::side::{Identity, Side};
use super::table_join::{TableJoin, Ttl};
use super::tables::{JoinedTables, SideKey};
use super::versions::Versions;
use super::{LEFT, RIGHT};
use crate::operator::{InputSpec, Payload, TablePayload};
use crate::rule::{CompiledRule, InputTable, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::TimeDomain;

pub fn compile(rule: &JoinRule, context: &mut RuleContext) -> Option<CompiledRule> {
    let [left, right] = context.inputs else { return None };
    let tables = JoinedTables::new(rule, [left.schema, right.schema], context.zone);
    let keys = tables.compile_key(context.problems)?;
    let condition = match &rule.on {
        Some(sql) => Some(Condition::compile(sql, &tables, context.zone, context.problems)?),
        None => None,
    };
    context.formulas_read_zone = condition.as_ref().is_some_and(|condition| condition.formulas.may_read_zone());
    let schemas = [left.schema.clone(), right.schema.clone()];
    let pairing = Pairing { join_type: rule.join_type, schemas, condition, result_key: ResultKey::None };

    let join = Join { inputs: [left, right], tables, keys, pairing };
    match rule.kind {
        JoinKind::Interval { before, after } => join.by_interval(before, after, context),
        JoinKind::Table { ttl: None } if join.is_of_equal_windows() => join.by_interval(0, 0, context),
        JoinKind::Table { ttl } => join.of_tables(ttl, context),
        JoinKind::AsOfEvent => join.of_lookups(true, context),
        JoinKind::AsOfArrival => join.of_lookups(false, context),
    }
}

/// What all kinds of join have in common.
struct Join<'a> {
    inputs: [&'a InputTable<'a>; 2],
    tables: JoinedTables<'a>,
    keys: [SideKey; 2],
    pairing: Pairing,
}

/// How the operator reads one side.
struct Reading {
    time: Option<TimeDomain>,
    /// See [`TablePayload::is_keyed`]. This is `None` for a [`Payload::Row`].
    is_keyed: Option<bool>,
}

impl Join<'_> {
    fn retracts(&self, side: usize) -> bool {
        self.inputs[side].change_mode != ChangeMode::Appends
    }

    fn has_key(&self, side: usize) -> bool {
        !self.inputs[side].schema.key.is_empty()
    }

    fn has_times(&self) -> bool {
        self.inputs.iter().all(|input| input.time.is_some())
    }

    /// Whether it joins the final results of windows by their bounds. Such rows match only rows of their own event time,
    /// so they need not be held any longer.
    fn is_of_equal_windows(&self) -> bool {
        let lead = |side: usize, part: usize| {
            let column = self.keys[side].columns[part]?;
            self.inputs[side].time_marks.iter().find(|mark| mark.column == column)?.lead
        };
        let has_bound = |part: usize| lead(LEFT, part).is_some_and(|left| lead(RIGHT, part) == Some(left));
        (0..self.keys[LEFT].columns.len()).any(has_bound)
            && !self.retracts(LEFT)
            && !self.retracts(RIGHT)
            && self.pairing.join_type != JoinType::Full
    }

    fn by_interval(self, before: i64, after: i64, context: &mut RuleContext) -> Option<CompiledRule> {
        if !self.has_times() {
            return None;
        }
        let operator = BoxedOperator::new(IntervalJoin::new(self.pairing.clone(), before, after));
        let change_mode =
            if self.retracts(LEFT) || self.retracts(RIGHT) { ChangeMode::Changes } else { ChangeMode::Appends };
        let readings = [LEFT, RIGHT].map(|_| Reading { time: Some(TimeDomain::Event), is_keyed: None });
        self.finish(operator, change_mode, readings, context)
    }

    fn of_tables(mut self, ttl: Option<i64>, context: &mut RuleContext) -> Option<CompiledRule> {
        let is_right_unique = self.keys[RIGHT].is_unique_in(self.inputs[RIGHT].schema);
        self.pairing.result_key = match self.pairing.join_type {
            _ if !self.has_key(LEFT) || !self.has_key(RIGHT) => ResultKey::None,
            JoinType::Inner | JoinType::Left if is_right_unique => ResultKey::Left,
            JoinType::Inner => ResultKey::Both,
            JoinType::Left | JoinType::Full => ResultKey::Digest,
        };
        for side in [LEFT, RIGHT].into_iter().filter(|&side| ttl.is_none() && !self.has_key(side)) {
            let id = &self.inputs[side].schema.id;
            let message = format!("{} keeps every row of {id}, which has no key", context.title);
            let fix = "give the join a `ttl`, an interval or `as-of`, or acknowledge this if the table stays small";
            context.report(Problem::warning(Warning::UnboundedState, message).fix(fix));
        }

        let only_grows = [LEFT, RIGHT].iter().all(|&side| !self.retracts(side) && !self.has_key(side));
        let change_mode = match self.pairing.result_key {
            _ if only_grows && self.pairing.join_type == JoinType::Inner => ChangeMode::Appends,
            // A row that has been forgotten comes again as an insert.
            ResultKey::Left | ResultKey::Both | ResultKey::Digest if ttl.is_some() => ChangeMode::Upserts,
            _ => ChangeMode::Changes,
        };
        let sides = [LEFT, RIGHT].map(|side| {
            let identity = match self.has_key(side) {
                true if self.keys[side].is_key_of(self.inputs[side].schema) => Identity::JoinKey,
                true => Identity::PrimaryKey,
                false => Identity::Values,
            };
            Side { index: side, key_parts: self.keys[side].parts.len(), identity }
        });
        let time = ttl.map(|_| if self.has_times() { TimeDomain::Event } else { TimeDomain::Processing });
        let readings = [LEFT, RIGHT].map(|side| Reading { time, is_keyed: Some(self.has_key(side)) });
        let ttl = ttl.zip(time).map(|(micros, time)| Ttl { micros, time });
        let operator = BoxedOperator::new(TableJoin::new(self.pairing.clone(), sides, ttl));
        self.finish(operator, change_mode, readings, context)
    }

    fn of_lookups(mut self, is_by_event: bool, context: &mut RuleContext) -> Option<CompiledRule> {
        let right = self.inputs[RIGHT].schema;
        if (self.retracts(RIGHT) || self.has_key(RIGHT)) && !self.keys[RIGHT].is_key_of(right) {
            let message =
                format!("{} looks up one row of {}, and `key` is not that table's key", context.title, right.id);
            let fix = "join by its primary key alone, and put any further condition in `on`; or give it that key with \
                       `deduplicate`";
            context.report(Problem::error(message).fix(fix));
            return None;
        }
        if is_by_event && !self.has_times() {
            return None;
        }

        self.pairing.result_key = if self.has_key(LEFT) { ResultKey::Left } else { ResultKey::None };
        let left_identity = match self.retracts(LEFT) {
            true if self.has_key(LEFT) => Some(Identity::PrimaryKey),
            true => Some(Identity::Values),
            false => None,
        };
        let left_time = self.inputs[LEFT].time.map(|_| TimeDomain::Event);
        let readings = [
            Reading { time: left_time, is_keyed: Some(left_identity == Some(Identity::PrimaryKey)) },
            Reading { time: is_by_event.then_some(TimeDomain::Event), is_keyed: Some(self.has_key(RIGHT)) },
        ];
        let change_mode = if self.retracts(LEFT) { ChangeMode::Changes } else { ChangeMode::Appends };
        let operator = AsOfJoin::new(self.pairing.clone(), Versions { is_by_event }, left_identity);
        self.finish(BoxedOperator::new(operator), change_mode, readings, context)
    }

    fn finish(
        self,
        operator: BoxedOperator,
        change_mode: ChangeMode,
        readings: [Reading; 2],
        context: &mut RuleContext,
    ) -> Option<CompiledRule> {
        let retracts = [LEFT, RIGHT].map(|side| self.retracts(side));
        let schema = self.result_schema(context);
        let mut inputs = Vec::new();
        for (side, (key, Reading { time, is_keyed })) in self.keys.into_iter().zip(readings).enumerate() {
            let first_result_column = side * self.inputs[LEFT].schema.columns.len();
            let also_stored = self.pairing.condition.as_ref().map_or_else(BTreeSet::new, |on| on.indexes[side].clone());
            let payload = match is_keyed {
                Some(is_keyed) => {
                    Payload::Table(TablePayload { first_result_column, also_stored, arguments: Vec::new(), is_keyed })
                }
                None => Payload::Row { first_result_column, also_stored },
            };
            let clock = self.tables.scopes[side].clock.clone();
            inputs.push(InputSpec { retracts: retracts[side], time, clock, key: key.parts, payload });
        }
        let time_marks = self.inputs[LEFT].time_marks.to_vec();
        Some(CompiledRule {
            operator,
            inputs,
            schema,
            change_mode,
            qualified_names: self.tables.qualified_names(),
            time_marks,
        })
    }

    fn result_schema(&self, context: &RuleContext) -> TableSchema {
        let [left, right] = self.tables.schemas;
        let mut columns = self.tables.result_columns();
        let key = match self.pairing.result_key {
            ResultKey::None => Vec::new(),
            ResultKey::Left => left.key.clone(),
            ResultKey::Both => {
                left.key.iter().copied().chain(right.key.iter().map(|at| at + left.columns.len())).collect()
            }
            ResultKey::Digest => {
                let id = Column::id_by_name(0, KEY_COLUMN, &columns);
                columns.push(Column::new(id, KEY_COLUMN, ColumnType::Text, false));
                vec![columns.len() - 1]
            }
        };
        TableSchema { id: context.name.clone(), columns, key }
    }
}
