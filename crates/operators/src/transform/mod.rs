//! Transforms: a rule from the file, compiled for one table, and applied to its changes.

mod apply;
mod compile;
mod metadata;
mod rule;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use pipeline_api::{ChangeMode, TableSchema, text};
use pipeline_expressions::{Clock, Compiled};

pub use apply::{lacks_old_row, unstable_row};
pub use compile::{Input, Memory};
use metadata::Extra;
pub use metadata::is_metadata;
pub use rule::{Rule, TransformRule, canonical_items};

#[derive(Debug)]
pub struct Transform {
    pub input: Arc<TableSchema>,
    pub output: Arc<TableSchema>,
    pub change_mode: ChangeMode,
    pub memory: Memory,
    /// Why it needs whole old rows, if it does.
    pub needs_old_rows: Option<&'static str>,
    /// The output columns whose value in an old row is not the one that was delivered.
    pub unstable: Vec<usize>,
    pub is_soft_delete: bool,
    /// The columns that a `*` leaves out, because the source cannot tell them from masked ones.
    pub withheld: Vec<String>,
    /// What its expressions read: the input's columns, then the extras.
    inputs: SchemaRef,
    extras: Vec<Extra>,
    clock: Clock,
    columns: Vec<Compiled>,
    filter: Option<(&'static str, Compiled)>,
    /// The source's key is all that the filter reads of a row.
    is_filter_by_key: bool,
    key: Key,
    /// Its key has a column that is [`Transform::unstable`], so no later change can find a row.
    has_unstable_key: bool,
    /// An old row is taken out by its values, so one that was never delivered must not be.
    retracts_by_value: bool,
}

/// How the output's key comes from the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Key {
    Same,
    /// Computed from the input's key.
    Derived,
    /// It reads other columns, so an update may change it.
    Other,
}

impl Transform {
    /// The output column that passes an input column on.
    pub fn output_of(&self, input: usize) -> Option<usize> {
        self.columns.iter().position(|column| column.as_input() == Some(input))
    }

    pub fn reads(&self, input: usize) -> bool {
        self.columns
            .iter()
            .chain(self.filter.as_ref().map(|(_, filter)| filter))
            .any(|part| part.inputs.contains(&input))
    }

    /// The constants and the parts of the table's name that its key holds. Tables that differ in these share no key.
    pub fn key_signature(&self) -> Vec<String> {
        let nulls = self.inputs.fields().iter().map(|field| arrow_array::new_null_array(field.data_type(), 1));
        let any_row = RecordBatch::try_new(self.inputs.clone(), nulls.collect()).ok();
        let mut signature = Vec::new();
        for column in self.output.key.iter().map(|&index| &self.columns[index]) {
            let constant =
                any_row.as_ref().filter(|_| column.inputs.is_empty()).and_then(|row| column.evaluate(row).ok());
            signature.extend(constant.map(|constant| text::value(&column.ty, &constant.values, 0)));
            let extras =
                column.inputs.iter().filter_map(|input| self.extras.get(input.checked_sub(self.input.columns.len())?));
            signature
                .extend(extras.filter_map(|extra| if let Extra::Constant(text) = extra { text.clone() } else { None }));
        }
        signature
    }

    /// Whether some column of the input does not reach the output as it is.
    pub fn hides_columns(&self) -> bool {
        (0..self.input.columns.len()).any(|input| self.output_of(input).is_none())
    }
}
