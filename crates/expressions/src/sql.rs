use pipeline_options::{Options, Problem, Written};

use crate::SqlError;

/// An option that holds SQL, parsed.
#[derive(Debug, Clone)]
pub struct Sql<T> {
    pub value: T,
    pub key: &'static str,
    written: Written,
}

impl<T> Sql<T> {
    /// `None` if it is absent or wrong. Text that lacks a `${...}` here is not blamed for being wrong.
    pub fn read(
        options: &mut Options,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, SqlError>,
    ) -> Option<Self> {
        let written = options.written(key)?;
        match parse(&written.text) {
            Ok(value) => return Some(Self { value, key, written }),
            Err(_) if written.is_unresolved => {}
            Err(mistake) => options.push(mistake.problem(key, &written)),
        }
        None
    }

    pub fn problem(&self, mistake: &SqlError) -> Problem {
        mistake.problem(self.key, &self.written)
    }

    /// Adds what compiling a part of it has found to `problems`.
    pub fn report(
        &self,
        compiled: Result<crate::Compiled, SqlError>,
        problems: &mut Vec<Problem>,
    ) -> Option<crate::Compiled> {
        let mistakes = compiled.as_ref().map_or_else(std::slice::from_ref, |compiled| &compiled.warnings);
        problems.extend(mistakes.iter().map(|mistake| self.problem(mistake)));
        compiled.ok()
    }
}
