//! The result of an export.

use pipeline_api::Problem;

pub struct Export {
    /// The text is of use only if none of the problems is an error.
    pub text: String,
    pub problems: Vec<Problem>,
}
