//! What an operator wants of the rows of an input, and the form in which it gets them.

use pipeline_expressions::{Clock, Compiled};

use crate::time::TimeDomain;

/// How an operator reads one table. The runner evaluates the expressions a batch at a time, and reports the rows for
/// which they fail.
#[derive(Debug)]
pub struct InputSpec {
    /// The operator takes old rows out, and so needs them whole. Otherwise it is given new rows only.
    pub retracts: bool,
    /// With no time, each row has [`crate::time::BEGINNING`], and the watermark moves only when the source ends.
    pub time: Option<TimeDomain>,
    /// The clock of the scope that the expressions were compiled in.
    pub clock: Clock,
    pub key: Vec<KeyPart>,
    pub payload: Payload,
}

/// An expression that rows are grouped or matched by.
#[derive(Debug)]
pub struct KeyPart {
    /// Errors give this as the column's name.
    pub name: String,
    pub expression: Compiled,
}

/// What [`InputRow::payload`] holds.
#[derive(Debug)]
pub enum Payload {
    /// A cell for each argument. If the input retracts, the row's primary key follows, to tell equal rows apart.
    Arguments(Vec<Argument>),
    /// A digest that identifies the row, and then the row as a [`crate::cell::RowWriter`] stores it.
    ///
    /// The operator's raw results must have all columns of this input, in order, from `first_result_column` on. The row
    /// has only those that the block's projection and filter read. An update comes as two changes.
    Row { first_result_column: usize },
}

#[derive(Debug)]
pub struct Argument {
    /// Errors give this as the column's name.
    pub name: String,
    pub expression: Compiled,
    pub usage: ArgumentUse,
}

/// How much of an argument matters. Unless it is the value, a long cell is replaced by its digest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ArgumentUse {
    /// Only whether it is NULL matters.
    Presence,
    /// Only whether it equals another matters.
    Equality,
    Value,
    /// The value becomes part of a key in the store, and so must be short.
    Rank,
}

/// A row that is added to an input, or taken out of it.
#[derive(Clone, Copy)]
pub struct InputRow<'a> {
    /// The index of the input, in the order of the rule's inputs.
    pub input: usize,
    /// A cell for each part of [`InputSpec::key`]. It can serve as the group of a [`pipeline_state::StateMap`].
    pub key: &'a [u8],
    pub time: i64,
    /// See [`Payload`].
    pub payload: &'a [u8],
    /// This is 1 for a row that is added, and -1 for one that is taken out.
    pub sign: i64,
}

impl InputSpec {
    pub(crate) fn arguments(&self) -> &[Argument] {
        match &self.payload {
            Payload::Arguments(arguments) => arguments,
            Payload::Row { .. } => &[],
        }
    }

    pub(crate) fn expressions(&self) -> impl Iterator<Item = &Compiled> {
        let key = self.key.iter().map(|part| &part.expression);
        key.chain(self.arguments().iter().map(|argument| &argument.expression))
    }
}
