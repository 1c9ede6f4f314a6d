//! An option of the pipeline file that holds SQL.

use pipeline_options::{Options, Problem, Written};

use crate::error::SqlError;
use crate::eval::compiled::Compiled;
use crate::syntax::{Item, OrderTerm, Syntax};
use crate::time::Zone;
use crate::user::Functions;

/// What a file's expressions mean, beyond their text.
#[derive(Debug, Clone)]
pub struct Dialect {
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    pub(crate) functions: Functions,
    /// The block may have come from Flink CDC, so a result that differs from Flink CDC's is worth a warning.
    warns_of_flink: bool,
}

/// A parsed option that has expressions.
pub trait Expressions {
    fn each(&mut self, visit: &mut dyn FnMut(&mut Syntax));
}

impl Expressions for Syntax {
    fn each(&mut self, visit: &mut dyn FnMut(&mut Syntax)) {
        visit(self);
    }
}

impl Expressions for Item {
    fn each(&mut self, visit: &mut dyn FnMut(&mut Syntax)) {
        if let Self::Named(_, syntax) = self {
            visit(syntax);
        }
    }
}

impl Expressions for OrderTerm {
    fn each(&mut self, visit: &mut dyn FnMut(&mut Syntax)) {
        visit(&mut self.value);
    }
}

impl<T: Expressions> Expressions for Vec<T> {
    fn each(&mut self, visit: &mut dyn FnMut(&mut Syntax)) {
        self.iter_mut().for_each(|item| item.each(visit));
    }
}

impl Dialect {
    pub fn new(zone: Zone) -> Self {
        Self { zone, functions: Functions::default(), warns_of_flink: true }
    }

    /// The dialect of the blocks that Flink CDC lacks.
    pub fn own_blocks(&self) -> Self {
        Self { warns_of_flink: false, ..self.clone() }
    }

    /// Does as [`Sql::read`] for expressions, which may then call the file's functions.
    pub fn read<T: Expressions>(
        &self,
        options: &mut Options,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, SqlError>,
    ) -> Option<Sql<T>> {
        let written = options.written(key)?;
        self.parse(options, key, written, parse)
    }

    /// Parses a text that has been taken from the option `key`.
    pub fn parse<T: Expressions>(
        &self,
        options: &mut Options,
        key: &'static str,
        written: Written,
        parse: impl FnOnce(&str) -> Result<T, SqlError>,
    ) -> Option<Sql<T>> {
        let mut sql = Sql::parse(options, key, written, parse)?;
        sql.value.each(&mut |syntax| syntax.1 = self.functions.clone());
        Some(Sql { warns_of_flink: self.warns_of_flink, ..sql })
    }
}

/// The parsed value of an option, with the place that its problems point at.
#[derive(Debug, Clone)]
pub struct Sql<T> {
    pub value: T,
    pub key: &'static str,
    written: Written,
    warns_of_flink: bool,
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
        Self::parse(options, key, written, parse)
    }

    fn parse(
        options: &mut Options,
        key: &'static str,
        written: Written,
        parse: impl FnOnce(&str) -> Result<T, SqlError>,
    ) -> Option<Self> {
        match parse(&written.text) {
            Ok(value) => Some(Self { value, key, written, warns_of_flink: true }),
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
                let warnings =
                    compiled.warnings.iter().filter(|warning| self.warns_of_flink || !warning.is_about_flink());
                problems.extend(warnings.map(|warning| self.problem(warning)));
                Some(compiled)
            }
            Err(error) => {
                problems.push(self.problem(&error));
                None
            }
        }
    }
}
