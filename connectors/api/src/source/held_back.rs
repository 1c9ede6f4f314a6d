//! Tables that the file selects and that the sinks do not get.

use std::fmt;

use crate::{Problem, TableId, Warning};

/// The other tables flow meanwhile. `status` and the metrics show it, and a run that must catch up fails for it.
#[derive(Debug, Clone, PartialEq)]
pub struct HeldBack {
    pub table: TableId,
    pub reason: String,
    pub fix: String,
}

impl HeldBack {
    pub fn because_of(table: &TableId, problem: Problem) -> Self {
        Self { table: table.clone(), reason: problem.message, fix: problem.fix.unwrap_or_default() }
    }

    pub fn warning(&self) -> Problem {
        Problem::warning(Warning::NotCaptured, self.to_string()).fix(&self.fix).of_table(&self.table)
    }
}

impl fmt::Display for HeldBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is not captured yet: {}", self.table, self.reason)
    }
}
