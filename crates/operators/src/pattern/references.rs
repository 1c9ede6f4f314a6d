//! Evaluates the expressions that read several rows of a match.

use pipeline_api::Result;
use pipeline_expressions::{Evaluated, RowChoice};
use pipeline_state::StateStore;

use super::attempt::Attempt;
use super::rows::Rows;
use crate::cell;
use crate::operator::{Formulas, InputRow};
use crate::window::Span;
use crate::window::aggregate::{Accumulator, Aggregates, Function};

/// Expressions whose inputs are references.
#[derive(Debug, Clone)]
pub struct References {
    pub references: Vec<Reference>,
    pub formulas: Formulas,
}

/// See [`pipeline_expressions::RowReference`].
#[derive(Debug, Clone)]
pub struct Reference {
    pub variable: Option<usize>,
    pub reading: Reading,
}

/// An `argument` is an index among those of a row.
#[derive(Debug, Clone)]
pub enum Reading {
    One {
        choice: RowChoice,
        argument: usize,
    },
    /// The aggregates have one function.
    All {
        aggregates: Aggregates,
        argument: Option<usize>,
    },
}

impl References {
    /// Each result has one row. An aggregate that overflows fails them all.
    pub fn evaluate(&self, store: &mut StateStore, rows: &Rows, attempt: &Attempt) -> Result<Vec<Evaluated>> {
        let mut cells = Vec::new();
        let mut has_overflowed = false;
        for reference in &self.references {
            let start = cells.len();
            reference.put_cell(store, rows, attempt, &mut cells)?;
            has_overflowed |= cells[start..] == [cell::OVERFLOW];
        }
        let mut results = self.formulas.evaluate(&cells, 1)?;
        for result in results.iter_mut().filter(|_| has_overflowed) {
            result.failures = vec![(0, "an aggregate does not fit its type")];
        }
        Ok(results)
    }
}

impl Reference {
    fn put_cell(&self, store: &mut StateStore, rows: &Rows, attempt: &Attempt, out: &mut Vec<u8>) -> Result<()> {
        let mut numbers = attempt.rows(self.variable);
        match &self.reading {
            Reading::One { choice, argument } => {
                let number = match *choice {
                    RowChoice::First(passed) => numbers.nth(passed as usize),
                    RowChoice::Last(passed) => numbers.nth_back(passed as usize),
                    RowChoice::All => None,
                };
                match number {
                    Some(number) => out.extend_from_slice(rows.get(store, number)?.argument(*argument)),
                    None => out.push(cell::NULL),
                }
            }
            Reading::All { argument: None, .. } => cell::put_integer(numbers.end - numbers.start, out),
            Reading::All { aggregates, .. } if numbers.is_empty() => {
                match aggregates.functions().all(Function::is_count) {
                    true => cell::put_integer(0, out),
                    false => out.push(cell::NULL),
                }
            }
            Reading::All { aggregates, argument: Some(argument) } => {
                let (key, span) = (rows.group, Span::ALL_TIME);
                let mut accumulator = Accumulator::default();
                for number in numbers {
                    let row = rows.get(store, number)?;
                    let row = InputRow {
                        input: 0,
                        key,
                        time: row.time(),
                        payload: row.argument(*argument),
                        sign: 1,
                        is_update: false,
                    };
                    aggregates.apply(&mut accumulator, &row);
                    aggregates.count_values(store, &mut accumulator, span.start, &row)?;
                }
                aggregates.put_results(store, &accumulator, key, span, out)?;
                aggregates.forget_values(store, key, span)?;
            }
        }
        Ok(())
    }
}
