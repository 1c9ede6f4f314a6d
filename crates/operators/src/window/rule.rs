//! A `window` block as an operator's rule.

use pipeline_api::Options;
use pipeline_expressions::{Dialect, Item, Zone};

use super::compile::compile;
use super::grid::GridShape;
use super::options::{WindowRule, WindowType};
use super::spec::{Emit, FOREVER};
use super::trailing::Frame;
use crate::help;
use crate::rule::{CompiledRule, EventTimeUse, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::time::TimeDomain;
use crate::transform::{Rule, canonical_expressions, canonical_items};

pub const TYPE: OperatorType = OperatorType { key: "window", filter_key: "having", stores_rows: false, read };

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::WINDOW);
    let input = InputRule::read(options, "source-table", "late-table");
    let rule = WindowRule::read(options, dialect);
    OwnOptions { inputs: vec![input], rule: rule.map(|rule| Box::new(rule) as _) }
}

impl OperatorRule for WindowRule {
    fn event_time_use(&self) -> EventTimeUse {
        match self.time {
            Some(TimeDomain::Event) => EventTimeUse::Required,
            Some(TimeDomain::Processing) => EventTimeUse::Unused,
            None if matches!(self.window_type, WindowType::Trailing(Frame::Rows { .. })) => EventTimeUse::Optional,
            None if !self.is_global() => EventTimeUse::Required,
            None if self.reads_time() => EventTimeUse::Optional,
            None => EventTimeUse::Unused,
        }
    }

    fn gives_event_time(&self) -> bool {
        !self.is_global() && self.time != Some(TimeDomain::Processing)
    }

    fn is_recomputable(&self) -> bool {
        let keeps_every_row = match self.window_type {
            WindowType::Global { ttl } => ttl.is_none(),
            _ => self.lateness == FOREVER && self.time != Some(TimeDomain::Processing),
        };
        keeps_every_row && self.emit != Emit::FirstMatch
    }

    fn is_verifiable(&self) -> bool {
        // A global window's FIRST_VALUE may go by the clock.
        self.is_recomputable() && self.emit == Emit::OnChange && !(self.is_global() && self.reads_time())
    }

    fn groups(&self) -> &[Item] {
        self.group_by.items()
    }

    fn state_recipe(&self, results: &Rule) -> String {
        // A result that has gone out is taken back as the projection and the filter made it, so they must stay. In a
        // trailing window, they decide which columns are stored.
        let is_trailing = matches!(self.window_type, WindowType::Trailing(_));
        self.own_recipe() + &if self.revises() || is_trailing { results.recipe() } else { String::new() }
    }

    fn restatable_recipe(&self, results: &Rule) -> Option<String> {
        let groups =
            self.groups().iter().filter_map(|item| if let Item::Named(name, _) = item { Some(&**name) } else { None });
        let bounds = ["window_start", "window_end"].into_iter().filter(|_| !self.is_global());
        let key = results.inherited_key_recipe(bounds.chain(groups))?;
        self.revises().then(|| self.own_recipe() + &key)
    }

    fn results_recipe(&self, results: &Rule) -> String {
        format!("{};{}", canonical_items(self.groups().iter().chain(self.aggregate_items())), results.recipe())
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        let has_event_time = context.inputs.first()?.time.is_some();
        let time = match self.event_time_use() {
            EventTimeUse::Required | EventTimeUse::Optional if has_event_time => Some(TimeDomain::Event),
            EventTimeUse::Required => return None,
            EventTimeUse::Optional => Some(TimeDomain::Processing),
            EventTimeUse::Unused => self.time,
        };
        compile(self, time, context)
    }
}

impl WindowRule {
    /// The part of [`OperatorRule::state_recipe`] that comes before the results.
    fn own_recipe(&self) -> String {
        let window_type = match self.window_type {
            WindowType::Grid(GridShape { size, step, cumulates, offset: 0, counts_months: false }) => {
                format!("grid {size} {step} {cumulates}")
            }
            WindowType::Grid(GridShape { size, step, cumulates, offset, counts_months }) => {
                format!("grid {size} {step} {cumulates} {offset} {counts_months}")
            }
            WindowType::Trailing(Frame::Time(size)) => format!("trailing {size}"),
            WindowType::Trailing(Frame::Rows { count, ttl }) => format!("trailing {count} rows {}", ttl.unwrap_or(0)),
            WindowType::Session { gap } => format!("session {gap}"),
            WindowType::Global { ttl } => format!("global {}", ttl.unwrap_or(0)),
        };
        let zone = self.zone.map_or(Zone::UTC, |calendar| calendar.zone);
        let is_processing = self.time == Some(TimeDomain::Processing);
        let groups = canonical_expressions(self.groups());
        let aggregates = canonical_expressions(self.aggregate_items());
        let emit = self.emit as u8;
        format!("{window_type};{zone};{is_processing};{groups};{aggregates};{emit};{};", self.lateness)
    }
}
