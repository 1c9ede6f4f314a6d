//! An operator's block in the file: the options that all operators have, and the rule with its own.

use std::any::Any;

use pipeline_api::{Options, Place, Problem, Selector, TableId};
use pipeline_expressions::{Dialect, Item};

use super::contract::{EventTimeUse, OperatorRule};
use crate::transform::Rule;

/// An entry of [`crate::OPERATOR_TYPES`].
pub struct OperatorType {
    /// The top-level key of the file under which its blocks are listed. Messages call the operator this too.
    pub key: &'static str,
    /// The option that filters its results.
    pub filter_key: &'static str,
    /// It may hold rows of a table with updates, which would lack a new column's default.
    pub stores_rows: bool,
    /// Reads the operator's inputs and its own options, and reports what is wrong with them. The name, the projection,
    /// the filter and the keys are read for it.
    ///
    /// It must ask for every option even after an error: the others are reported as unknown, and the JSON Schema is made
    /// by calling it on an empty block.
    pub read: fn(&mut Options, &Dialect) -> OwnOptions,
}

/// What [`OperatorType::read`] has read. A part is `None` if it has been reported.
pub struct OwnOptions {
    pub inputs: Vec<Option<InputRule>>,
    pub rule: Option<Box<dyn OperatorRule>>,
}

/// The options that name one input of an operator.
pub struct InputRule {
    /// The option that names the table.
    pub key: &'static str,
    pub place: Place,
    pub tables: Selector,
    /// What the block's expressions call the table, if the file says.
    pub alias: Option<String>,
    pub late_table: Option<TableId>,
}

impl InputRule {
    pub fn read(options: &mut Options, key: &'static str, late_table_key: &'static str) -> Option<Self> {
        let tables = options.require(key, "orders").selector(key);
        let late_table = options.table_id(late_table_key);
        Some(Self { key, place: options.place(key), tables: tables?, alias: None, late_table })
    }

    /// Reads an input that may be written as `orders AS a`.
    pub fn read_with_alias(options: &mut Options, key: &'static str, late_table_key: &'static str) -> Option<Self> {
        let written = options.require(key, "orders").written(key).filter(|written| !written.is_unresolved);
        let late_table = options.table_id(late_table_key);
        let text = written?.text;
        let (table, alias) = match Vec::from_iter(text.rsplitn(3, ' '))[..] {
            [alias, word, table] if word.eq_ignore_ascii_case("AS") => {
                (table, Some(alias.trim_matches('`').to_owned()))
            }
            _ => (&*text, None),
        };
        let fix = "write a table's id, such as `public.orders` or `public.orders AS a`";
        let tables = Selector::parse_beside(table, &options.first_parts);
        let report = |cause| options.report(key, Problem::error(format!("`{key}`: {cause}")).fix(fix));
        let tables = tables.map_err(report).ok()?;
        Some(Self { key, place: options.place(key), tables, alias, late_table })
    }
}

pub struct OperatorBlock {
    /// See [`OperatorType::key`].
    pub type_key: &'static str,
    /// See [`OperatorType::stores_rows`].
    pub stores_rows: bool,
    /// The name of the table that the operator makes, and of its state.
    pub name: TableId,
    pub place: Place,
    pub inputs: Vec<InputRule>,
    /// The projection, the filter and the keys of the results.
    pub results: Rule,
    /// This is `None` if the operator's own options have been reported. The rest of the file is checked even then.
    pub(super) rule: Option<Box<dyn OperatorRule>>,
}

impl OperatorBlock {
    pub fn read(operator_type: &OperatorType, options: &mut Options, dialect: &Dialect) -> Option<Self> {
        let dialect = &dialect.own_blocks();
        let OwnOptions { inputs, rule } = (operator_type.read)(options, dialect);
        let name = options.require("name", "per_card").table_id("name");
        let results = Rule::read(options, operator_type.filter_key, dialect);
        options.node("description");
        Some(Self {
            type_key: operator_type.key,
            stores_rows: operator_type.stores_rows,
            name: name?,
            place: options.place("name"),
            inputs: inputs.into_iter().collect::<Option<_>>()?,
            results,
            rule,
        })
    }

    /// Messages call the operator this, as in `window per_card`.
    pub fn title(&self) -> String {
        format!("{} {}", self.type_key, self.name)
    }

    /// The rule, if it is of this type. An export needs it to write the operator in another language.
    pub fn rule_as<R: OperatorRule>(&self) -> Option<&R> {
        let rule: &dyn Any = self.rule.as_deref()?;
        rule.downcast_ref()
    }

    /// See [`OperatorRule::groups`].
    pub fn groups(&self) -> &[Item] {
        self.rule.as_ref().map_or(&[], |rule| rule.groups())
    }

    /// A block that has been reported counts as [`EventTimeUse::Optional`], which causes no further problem.
    fn event_time_use(&self) -> EventTimeUse {
        self.rule.as_ref().map_or(EventTimeUse::Optional, |rule| rule.event_time_use())
    }

    /// Whether the operator cannot do without its inputs' watermarks.
    pub fn needs_event_time(&self) -> bool {
        self.event_time_use() == EventTimeUse::Required
    }

    /// Whether the operator goes by its inputs' watermarks, if they have any.
    pub fn takes_event_time(&self) -> bool {
        self.event_time_use() != EventTimeUse::Unused
    }

    /// See [`OperatorRule::is_recomputable`].
    pub fn is_recomputable(&self) -> bool {
        self.rule.as_ref().is_some_and(|rule| rule.is_recomputable())
    }

    /// See [`OperatorRule::is_verifiable`].
    pub fn is_verifiable(&self) -> bool {
        self.rule.as_ref().is_some_and(|rule| rule.is_verifiable())
    }

    /// See [`OperatorRule::gives_event_time`].
    pub fn gives_event_time(&self) -> bool {
        self.rule.as_ref().is_none_or(|rule| rule.gives_event_time())
    }

    /// See [`OperatorRule::state_recipe`].
    pub fn state_recipe(&self) -> String {
        self.rule.as_ref().map(|rule| rule.state_recipe(&self.results)).unwrap_or_default()
    }

    /// See [`OperatorRule::restatable_recipe`].
    pub fn restatable_recipe(&self) -> Option<String> {
        self.rule.as_ref()?.restatable_recipe(&self.results)
    }

    /// See [`OperatorRule::results_recipe`].
    pub fn results_recipe(&self) -> String {
        self.rule.as_ref().map(|rule| rule.results_recipe(&self.results)).unwrap_or_default()
    }
}
