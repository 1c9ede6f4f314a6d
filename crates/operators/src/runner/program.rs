//! An operator's block, compiled for its inputs' columns as they are now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::ColumnType;
use pipeline_expressions::Compiled;

use super::input::InputPlan;
use super::worker::BoxedOperator;
use crate::time::TimeMark;
use crate::transform::Transform;

/// A program holds no state, so any number of runners can share it.
#[derive(Debug)]
pub struct Program {
    /// Messages call the operator this, as in `window per_card`.
    pub title: String,
    pub inputs: Vec<InputPlan>,
    /// This turns the operator's raw results into its table.
    pub transform: Arc<Transform>,
    /// The type of the results' event time, if they have one.
    pub time: Option<ColumnType>,
    /// The columns of its table that tell that time.
    pub time_marks: Vec<TimeMark>,
    pub(crate) operator: BoxedOperator,
    /// What each part of the state is stored as. State with a part that was stored as something else cannot be used.
    pub(crate) encodings: BTreeMap<String, String>,
    pub(crate) formulas_read_zone: bool,
}

impl Program {
    /// Whether what the operator stores may depend on the pipeline's time zone. Its `transform` has no part in that.
    pub fn state_may_read_zone(&self) -> bool {
        let mut of_inputs = self.inputs.iter().flat_map(|input| input.spec.expressions());
        self.formulas_read_zone || of_inputs.any(Compiled::may_read_zone)
    }

    /// Whether the operator reads the clock or a random value from its rows.
    pub fn has_volatile_input(&self) -> bool {
        self.inputs.iter().flat_map(|input| input.spec.expressions()).any(|expression| expression.is_volatile)
    }
}
