//! What a function may use and report while its call is compiled.

use arrow_schema::SchemaRef;
use pipeline_options::Warning;

use crate::error::SqlError;
use crate::time::{Clock, Zone};

/// The context of one expression.
pub struct Context {
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    pub clock: Clock,
    /// The columns that the expression may read.
    pub inputs: SchemaRef,
    /// A function sets this if it may give another value for the same row.
    pub is_volatile: bool,
    pub warnings: Vec<SqlError>,
}

impl Context {
    /// Adds a warning about the part of the expression that is being compiled.
    pub fn warn(&mut self, id: Warning, message: &str, fix: &str) {
        self.warnings.push(SqlError::new(format!("{message}:"), fix).into_warning(id));
    }
}
