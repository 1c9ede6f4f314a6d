//! The trait of an operator's rule.

use std::any::Any;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, ColumnType, Place, Problem, TableId, TableSchema};
use pipeline_expressions::{Item, Zone};

use crate::operator::InputSpec;
use crate::runner::BoxedOperator;
use crate::time::TimeMark;
use crate::transform::{QualifiedName, Rule};

/// The options that are an operator's own, as they were read from its block.
///
/// A rule knows no table. Only [`Self::compile`] is given columns, so the other methods serve a check that reaches no
/// server. In the recipes, `results` is the block's projection, filter and keys.
pub trait OperatorRule: Any + Send + Sync {
    fn event_time_use(&self) -> EventTimeUse;

    /// Whether the results have an event time, so that another operator can go by it. They have one only if the operator
    /// goes by the event time of its first input, whose type it then has.
    fn gives_event_time(&self) -> bool;

    /// Whether the results follow from the inputs' current rows alone. Only then may a run compute them afresh unasked.
    fn is_recomputable(&self) -> bool {
        false
    }

    /// Whether the results that have gone out also are the same at any time, and in any order of the rows. Only then can
    /// `verify` compare them with the source.
    fn is_verifiable(&self) -> bool {
        self.is_recomputable()
    }

    /// The expressions whose values divide the rows of a single input into groups that never meet, each under the name
    /// that it has in the raw results. Shards are allowed only if these include the key of the source's partitions.
    fn groups(&self) -> &[Item];

    /// All that the state depends on, as text. After an edit of the file that changes it, the state cannot be used.
    ///
    /// Checkpoints hold a digest of it, so the text for a given rule must never change. Expressions go into it in their
    /// [`pipeline_expressions::Syntax::canonical`] form.
    fn state_recipe(&self, results: &Rule) -> String;

    /// For an operator whose [`Self::state_recipe`] has the results, because it revises them: that text with only the part
    /// of the results that makes their key. After an edit that leaves this the same, the state stays, and the operator
    /// [gives its results again](crate::operator::Operator::restate).
    fn restatable_recipe(&self, _results: &Rule) -> Option<String> {
        None
    }

    /// What else the delivered rows depend on. After an edit that changes only this, the state is still good. The text
    /// for a given rule must never change either.
    fn results_recipe(&self, results: &Rule) -> String;

    /// Compiles the rule for the inputs' columns as they are now. It is called again whenever they change, and the state
    /// then stays. The runner refuses to go on if a key, an argument or a stored column has got other cells.
    ///
    /// Every mistake goes to [`RuleContext::problems`], and `None` means that there is no operator. An input that lacks
    /// a required event time has been reported already, so `None` is all that it needs.
    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule>;
}

/// Whether an operator goes by its inputs' watermarks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EventTimeUse {
    /// An input without a watermark is an error.
    Required,
    /// The operator goes by a watermark if there is one.
    Optional,
    Unused,
}

/// What a rule is compiled against.
pub struct RuleContext<'a> {
    /// The table that the operator makes.
    pub name: &'a TableId,
    /// Messages call the operator this, as in `window per_card`.
    pub title: &'a str,
    pub place: Place,
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    /// A rule sets this if its own [`crate::operator::Formulas`] may read that zone.
    pub formulas_read_zone: bool,
    /// There is one for each of the block's inputs, in order.
    pub inputs: &'a [InputTable<'a>],
    pub problems: &'a mut Vec<Problem>,
}

impl<'a> RuleContext<'a> {
    /// Adds an error at the block.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem.at(self.place));
    }

    /// Returns `None`, after an error, if two of the raw results' columns have one name.
    pub fn result_schema(&mut self, columns: Vec<Column>, key: Vec<usize>) -> Option<TableSchema> {
        let is_repeated = |index: &usize| columns[..*index].iter().any(|earlier| earlier.name == columns[*index].name);
        if let Some(name) = (0..columns.len()).find(is_repeated).map(|index| &columns[index].name) {
            let problem = Problem::error(format!("{} has two columns named {name}", self.title));
            self.report(problem.about(name).fix("give one another name with AS"));
            return None;
        }
        Some(TableSchema { id: self.name.clone(), columns, key })
    }

    /// The only input of an operator that takes rows as events. Returns `None`, after an error, if those can change.
    pub fn event_input(&mut self) -> Option<&'a InputTable<'a>> {
        let input = self.inputs.first()?;
        if input.change_mode == ChangeMode::Appends {
            return Some(input);
        }
        let id = &input.schema.id;
        let problem = Problem::error(format!("{} takes rows as events, and {id} has updates or deletes", self.title));
        self.report(problem.fix(
            "read a table of inserts. For a database's table, list it in the source's `append-only-tables`; for a topic, \
             leave out `primary-keys`. Of the steps, only those that never revise a result give inserts",
        ));
        None
    }
}

/// A table that an operator reads.
#[derive(Clone)]
pub struct InputTable<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub change_mode: ChangeMode,
    /// An insert may bring a key that is there already, without the row that it replaces.
    pub repeats_keys: bool,
    /// The type of the table's event time, if it has one.
    pub time: Option<&'a ColumnType>,
    pub time_marks: &'a [TimeMark],
    /// The source's columns that the table's time and its computed columns come from.
    pub sources: Vec<&'a Column>,
    /// See [`crate::transform::Transform::unstable`].
    pub unstable: &'a [usize],
}

/// An operator before the block's projection and filter.
pub struct CompiledRule {
    pub operator: BoxedOperator,
    /// There is one for each input, in order.
    pub inputs: Vec<InputSpec>,
    /// The raw results, which have the id [`RuleContext::name`]. A column's id must stay the same from one compilation
    /// to the next, as [`Column::id_by_name`] makes it.
    pub schema: TableSchema,
    /// Which kinds of change the raw results have.
    pub change_mode: ChangeMode,
    /// For each raw column, the `table.column` that expressions may also call it. This may be empty.
    pub qualified_names: Vec<QualifiedName>,
    /// The raw columns that tell a result's event time.
    pub time_marks: Vec<TimeMark>,
}
