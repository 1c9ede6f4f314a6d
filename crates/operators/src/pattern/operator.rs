//! Runs a pattern. Each row begins an attempt at a match, and continues or ends those of its group.
//!
//! **Invariant.** A match goes out only when no attempt that began before it is open. The rows from the first attempt's first
//! one on are stored, and no others. With `within`, a group has a timer at or before the time when an open attempt runs out.
//!
//! **Crashes.** All of that is in the store, and a row leaves [`InOrder`] in the same timer that matches it.

use arrow_array::cast::AsArray;
use pipeline_api::Result;
use pipeline_state::{StateMap, StateStore, Timer};

use super::attempt::{Attempt, Attempts};
use super::references::References;
use super::rows::{Row, Rows};
use super::rule::{AfterMatch, PatternRule};
use super::sequence::Element;
use crate::cell::{self, CellUse, CellWriter};
use crate::operator::{Context, Expiry, InOrder, InputRow, Operator, OperatorProperties, Outcome};
use crate::time::END;

const ATTEMPTS: StateMap<(), Attempts> = StateMap::new(1);

/// The actions of timers.
const MATCH_ROWS: u8 = 0;
/// The payload is the group.
const GIVE_UP: u8 = 1;

/// Each row costs a step of every open attempt of its group.
const MOST_ATTEMPTS: usize = 10_000;
const TOO_MANY: &str = "over 10,000 matches of one group are open, so this row can begin none. Shorten `within`";

/// Whether a variable takes a row.
#[derive(Debug, Clone)]
pub enum Condition {
    Always,
    /// The row's argument with this index tells.
    OfRow(usize),
    OfMatch(References),
}

#[derive(Debug, Clone)]
pub struct Pattern {
    elements: Vec<Element>,
    conditions: Vec<Condition>,
    measures: References,
    measure_names: Vec<String>,
    within: Option<i64>,
    after_match: AfterMatch,
    /// An attempt also stands for those that begin at the later rows of its first variable, since they would all go the same
    /// way. So a long run of such rows costs one attempt.
    shares_attempts: bool,
}

impl Operator for Pattern {
    fn properties(&self) -> OperatorProperties {
        OperatorProperties::new(Some(ATTEMPTS.tag()), Expiry::Entries)
    }

    fn apply(&mut self, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        InOrder::hold(context, row, MATCH_ROWS)
    }

    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        if timer.action == GIVE_UP {
            return self.give_up(context, timer);
        }
        let page = InOrder::due(context, timer)?;
        for row in &page.rows {
            self.match_row(context, &row.as_input())?;
            row.release(context)?;
        }
        page.go_on(context, timer)
    }
}

impl Pattern {
    pub fn new(
        rule: &PatternRule,
        conditions: Vec<Condition>,
        measures: References,
        measure_names: Vec<String>,
    ) -> Self {
        let starts_with_run = rule.elements.first().is_some_and(|first| first.is_greedy && first.most.is_none());
        let reads_single_rows = conditions.iter().all(|condition| !matches!(condition, Condition::OfMatch(_)));
        Self {
            elements: rule.elements.clone(),
            conditions,
            measures,
            measure_names,
            within: rule.within,
            after_match: rule.after_match,
            shares_attempts: starts_with_run && reads_single_rows,
        }
    }

    fn match_row(&self, context: &mut Context, input: &InputRow) -> Result<()> {
        let Attempts { stored, mut list } = ATTEMPTS.entry(input.key, ()).get(&context.store)?;
        let rows = Rows { group: input.key, latest: Some((stored.end, Row::new(input))) };
        let was_open = !list.is_empty();
        self.end_overdue(&context.store, &rows, &mut list, input.time)?;

        let mut next = Vec::with_capacity(list.len() + 1);
        for attempt in list {
            if attempt.is_complete {
                next.push(attempt);
            } else {
                self.step(context, &rows, &attempt, attempt.counts.len() - 1, &mut next)?;
            }
        }
        let is_in_run = |attempt: &Attempt| attempt.counts.len() == 1 && !attempt.is_complete;
        if !(self.shares_attempts && next.last().is_some_and(is_in_run)) {
            let new = Attempt { first: stored.end, first_time: input.time, counts: Vec::new(), is_complete: false };
            self.step(context, &rows, &new, 0, &mut next)?;
        }
        if next.len() > MOST_ATTEMPTS {
            next.truncate(MOST_ATTEMPTS);
            context.results.fail("match", TOO_MANY);
        }

        self.give_matches(context, &rows, &mut next, input.time)?;
        if !was_open || self.within.is_none() {
            self.set_timer(context, input.key, &next)?;
        }
        self.store(&mut context.store, rows, Attempts { stored, list: next })
    }

    /// Adds what becomes of an attempt with the latest row, which is offered to this variable and then to those after it.
    fn step(
        &self,
        context: &mut Context,
        rows: &Rows,
        attempt: &Attempt,
        variable: usize,
        next: &mut Vec<Attempt>,
    ) -> Result<()> {
        let Some(element) = self.elements.get(variable) else { return Ok(()) };
        let count = attempt.counts.get(variable).copied().unwrap_or(0);
        let mut taken = None;
        if element.can_take_more(count) {
            let longer = attempt.with_row_of(variable);
            taken = self.holds(context, rows, &longer, variable)?.then_some(longer);
        }
        if count >= element.least && !(element.is_greedy && taken.is_some()) {
            self.step(context, rows, attempt, variable + 1, next)?;
        }

        let Some(mut taken) = taken else { return Ok(()) };
        taken.is_complete = variable + 1 == self.elements.len() && count + 1 >= element.least;
        // Of the attempts with one first row, the first to be complete is the match.
        let rivals = next.iter().rev().take_while(|other| other.first == taken.first).count();
        if next.last().is_some_and(|other| rivals > 0 && other.is_complete) {
            return Ok(());
        }
        if taken.is_complete {
            next.truncate(next.len() - rivals);
        }
        next.push(taken);
        Ok(())
    }

    /// The attempt has the latest row already. A condition that fails is reported, and does not hold.
    fn holds(&self, context: &mut Context, rows: &Rows, attempt: &Attempt, variable: usize) -> Result<bool> {
        match &self.conditions[variable] {
            Condition::Always => Ok(true),
            Condition::OfRow(argument) => {
                let cell = rows.latest.as_ref().map_or(&[cell::NULL][..], |(_, row)| row.argument(*argument));
                Ok(cell != [cell::NULL] && cell::as_exact(cell) != 0)
            }
            Condition::OfMatch(condition) => {
                let Some(result) = condition.evaluate(&mut context.store, rows, attempt)?.pop() else {
                    return Ok(false);
                };
                result
                    .failures
                    .iter()
                    .for_each(|(_, cause)| context.results.fail(&self.elements[variable].name, cause));
                Ok(result.failures.is_empty() && result.values.as_boolean().iter().eq([Some(true)]))
            }
        }
    }

    /// Gives the matches that no open attempt comes before.
    fn give_matches(&self, context: &mut Context, rows: &Rows, list: &mut Vec<Attempt>, time: i64) -> Result<()> {
        while let Some(found) = list.first().filter(|first| first.is_complete) {
            self.give(context, rows, found, time)?;
            let start = match self.after_match {
                AfterMatch::PastLastRow => found.rows(None).end,
                AfterMatch::ToNextRow => found.first + 1,
            };
            self.move_starts(&context.store, rows, list, |attempt| attempt.first < start)?;
        }
        Ok(())
    }

    fn give(&self, context: &mut Context, rows: &Rows, found: &Attempt, time: i64) -> Result<()> {
        let mut cells = rows.group.to_vec();
        let values = self.measures.evaluate(&mut context.store, rows, found)?;
        for ((value, expression), name) in
            values.iter().zip(&self.measures.formulas.expressions).zip(&self.measure_names)
        {
            if let Some((_, cause)) = value.failures.first() {
                context.results.fail(name, cause);
                return Ok(());
            }
            CellWriter::new(&expression.ty, &value.values, CellUse::Value).write(0, &mut cells);
        }
        context.results.push(None, Some(&cells), time);
        Ok(())
    }

    /// Ends the open attempts that a row of this time would be too late for.
    fn end_overdue(&self, store: &StateStore, rows: &Rows, list: &mut Vec<Attempt>, time: i64) -> Result<()> {
        let Some(within) = self.within else { return Ok(()) };
        self.move_starts(store, rows, list, |attempt| !attempt.is_complete && attempt.first_time + within <= time)
    }

    /// Ends the attempts that start too early. One that stands for later ones becomes the first of those that does not.
    fn move_starts(
        &self,
        store: &StateStore,
        rows: &Rows,
        list: &mut Vec<Attempt>,
        is_too_early: impl Fn(&Attempt) -> bool,
    ) -> Result<()> {
        for attempt in list.iter_mut().filter(|_| self.shares_attempts) {
            let least = if attempt.counts.len() == 1 { 1 } else { self.elements[0].least.max(1) };
            while is_too_early(attempt) && attempt.counts[0] > least {
                attempt.counts[0] -= 1;
                attempt.first += 1;
                attempt.first_time = rows.get(store, attempt.first)?.time();
            }
        }
        list.retain(|attempt| !is_too_early(attempt));
        Ok(())
    }

    /// Without `within`, only the end of a bounded source ends the attempts that a match waits for.
    fn set_timer(&self, context: &mut Context, group: &[u8], list: &[Attempt]) -> Result<()> {
        let time = match (self.within, list.first()) {
            (Some(within), Some(first)) => first.first_time + within + 1,
            (None, _) if list.iter().any(|attempt| attempt.is_complete) => END,
            _ => return Ok(()),
        };
        context.set_timer(Timer { time, action: GIVE_UP, payload: group })
    }

    fn give_up(&self, context: &mut Context, timer: Timer) -> Result<()> {
        let Attempts { stored, mut list } = ATTEMPTS.entry(timer.payload, ()).get(&context.store)?;
        let rows = Rows { group: timer.payload, latest: None };
        let mut time = timer.time - 1;
        if timer.time == END {
            list.retain(|attempt| attempt.is_complete);
            time = context.results.fired_until + 1;
        }
        self.end_overdue(&context.store, &rows, &mut list, time)?;
        self.give_matches(context, &rows, &mut list, time)?;
        self.set_timer(context, timer.payload, &list)?;
        self.store(&mut context.store, rows, Attempts { stored, list })
    }

    /// Stores the attempts with their rows, and removes the rows that none of them has.
    fn store(&self, store: &mut StateStore, rows: Rows, mut attempts: Attempts) -> Result<()> {
        let entry = ATTEMPTS.entry(rows.group, ());
        let needed_from = attempts.list.first().map_or(attempts.stored.end, |first| first.first);
        rows.remove(store, attempts.stored.start..needed_from)?;
        attempts.stored = needed_from..attempts.stored.end + i64::from(rows.latest.is_some());
        if !attempts.list.is_empty() {
            rows.store_latest(store)?;
        }
        entry.put(store, attempts)
    }
}
