//! Carries the cause of a row's failure through DataFusion, and keeps DataFusion's own messages, which quote values,
//! from reaching the user.

use std::fmt;

use arrow_schema::ArrowError;
use datafusion_common::DataFusionError;

use crate::error::Cause;

/// A function of one row returns this in place of a cause to say that its result is NULL. It must not have written
/// anything for that row.
pub const NULL: Cause = "";
pub const OVERFLOW: Cause = "the result overflows its type";
pub const OUT_OF_TIME: Cause = "the function has not ended within 10 million instructions";
const BAD_CAST: Cause = "the value does not fit the type that it is cast to";

#[derive(Debug)]
struct KernelError(Cause);

impl fmt::Display for KernelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for KernelError {}

pub fn into_datafusion_error(cause: Cause) -> DataFusionError {
    DataFusionError::External(Box::new(KernelError(cause)))
}

pub fn cause_of(error: &DataFusionError) -> Cause {
    match error.find_root() {
        DataFusionError::External(cause) => cause.downcast_ref::<KernelError>().map_or(BAD_CAST, |error| error.0),
        DataFusionError::ArrowError(cause, _) => match **cause {
            ArrowError::DivideByZero => "division by zero",
            ArrowError::ArithmeticOverflow(_) | ArrowError::ComputeError(_) => OVERFLOW,
            _ => BAD_CAST,
        },
        _ => "it cannot be computed",
    }
}
