//! What an operator wants of the rows of an input, and the form in which it gets them.

use std::collections::BTreeSet;

use pipeline_expressions::{Clock, Compiled};
use pipeline_state::bytes::Cursor;

use crate::time::TimeDomain;

/// How an operator reads one table. The runner evaluates the expressions a batch at a time, and reports the rows for
/// which they fail.
#[derive(Debug)]
pub struct InputSpec {
    /// The operator takes old rows out. Otherwise it is given new rows only.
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
    /// has only those that the block's projection and filter read, and those in `also_stored`. An update comes as two changes.
    Row { first_result_column: usize, also_stored: BTreeSet<usize> },
    /// A [`TableRow`].
    Table(TablePayload),
}

#[derive(Debug, Default)]
pub struct TablePayload {
    /// See [`Payload::Row`] for these two.
    pub first_result_column: usize,
    pub also_stored: BTreeSet<usize>,
    pub arguments: Vec<Argument>,
    /// The operator finds a row by the table's primary key, and so needs no old rows. A row that is added then replaces the
    /// one with its key. Of a row that is taken out, only that key is known. Otherwise an update comes as two changes.
    pub is_keyed: bool,
}

/// The parts of a [`Payload::Table`].
#[derive(Clone, Copy)]
pub struct TableRow<'a> {
    /// The changes of one transaction have the same number, and so do the rows of a snapshot.
    pub transaction: u64,
    /// The primary key, as cells or as their digest. It is empty unless the input [is keyed](TablePayload::is_keyed).
    pub id: &'a [u8],
    /// A cell for each argument.
    pub arguments: &'a [u8],
    /// The row as a [`crate::cell::RowWriter`] stores it.
    pub columns: &'a [u8],
}

impl<'a> TableRow<'a> {
    #[inline]
    pub fn read(payload: &'a [u8]) -> Self {
        let mut bytes = Cursor::new(payload);
        let transaction = u64::from_be_bytes(bytes.array());
        Self { transaction, id: bytes.sized(), arguments: bytes.sized(), columns: bytes.rest() }
    }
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
    /// The row is the old or the new one of an update. This is only a hint, and is false for a row that has been stored.
    pub is_update: bool,
}

impl InputSpec {
    /// Whether each update and delete must come with its whole old row.
    pub fn needs_old_rows(&self) -> bool {
        self.retracts && !self.is_keyed()
    }

    /// See [`TablePayload::is_keyed`].
    #[inline]
    pub(crate) fn is_keyed(&self) -> bool {
        matches!(self.payload, Payload::Table(TablePayload { is_keyed: true, .. }))
    }

    pub(crate) fn arguments(&self) -> &[Argument] {
        match &self.payload {
            Payload::Arguments(arguments) | Payload::Table(TablePayload { arguments, .. }) => arguments,
            Payload::Row { .. } => &[],
        }
    }

    pub(crate) fn expressions(&self) -> impl Iterator<Item = &Compiled> {
        let key = self.key.iter().map(|part| &part.expression);
        key.chain(self.arguments().iter().map(|argument| &argument.expression))
    }
}
