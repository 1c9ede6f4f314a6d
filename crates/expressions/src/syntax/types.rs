//! Reads the names of types.

use pipeline_core::ColumnType;

use crate::error::SqlError;

pub fn parse_type(text: &str) -> Result<ColumnType, SqlError> {
    pipeline_options::parse_type(text).map_err(|error| SqlError::new(error.message, error.fix).about(text))
}
