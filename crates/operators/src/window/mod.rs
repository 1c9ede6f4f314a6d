//! Watermarks, windows and joins. A window or a join is an operator: it reads one or two tables and makes another.

mod aggregate;
mod cell;
mod compile;
mod grid;
mod intake;
mod join;
mod operator;
mod panes;
mod queue;
mod results;
mod rule;
mod sessions;
mod state;
mod sum;
mod wide_sum;
mod windows;

pub use compile::{Feed, Program};
pub use intake::Timing;
pub use operator::{Operator, StoredOperator};
pub use results::{Produced, Stamp};
pub use rule::{Emit, Form, JoinRule, Kind, OperatorRule, Time, WatermarkRule, WindowRule};

/// The watermark before any row.
pub const BEGINNING: i64 = i64::MIN;
/// The watermark at the end of a bounded source.
const END: i64 = i64::MAX - 1;
/// The years 1 to 9999. With these and the longest lengths that a file may give, no sum of times overflows.
pub(crate) const EVENT_TIMES: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;
