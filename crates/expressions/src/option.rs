//! An option of the pipeline file that holds SQL.

use pipeline_options::{Options, Problem, Written};

use crate::error::SqlError;
use crate::eval::compiled::Compiled;

/// The parsed value of an option, with the place that its problems point at.
#[derive(Debug, Clone)]
pub struct Sql<T> {
    pub value: T,
    pub key: &'static str,
    written: Written,
}

impl<T> Sql<T> {
    /// Returns `None` if the option is absent or does not parse. Text with a `${...}` that has no value here is not
    /// reported, since it may parse where the variable is set.
    pub fn read(
        options: &mut Options,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, SqlError>,
    ) -> Option<Self> {
        let written = options.written(key)?;
        match parse(&written.text) {
            Ok(value) => Some(Self { value, key, written }),
            Err(error) => {
                if !written.is_unresolved {
                    options.push(error.problem(key, &written));
                }
                None
            }
        }
    }

    pub fn problem(&self, error: &SqlError) -> Problem {
        error.problem(self.key, &self.written)
    }

    /// Adds the error or the warnings from compiling a part of this option to `problems`.
    pub fn report(&self, compiled: Result<Compiled, SqlError>, problems: &mut Vec<Problem>) -> Option<Compiled> {
        match compiled {
            Ok(compiled) => {
                problems.extend(compiled.warnings.iter().map(|warning| self.problem(warning)));
                Some(compiled)
            }
            Err(error) => {
                problems.push(self.problem(&error));
                None
            }
        }
    }
}
