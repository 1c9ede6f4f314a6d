//! The `window` block: aggregates over tumbling, hopping, cumulating, session, global and trailing windows.
//!
//! From the file to a running operator: `options` has the block as it is read, `compile` fits it to a table's columns,
//! and `rule` makes an operator's rule of both.
//!
//! At run time, from the top down: `operator` hands each row and timer to `grid_windows`, `sessions` or `global`. Those
//! change the `state`, and tell the `emitter`, which decides what goes out. For hops and cumulates it has
//! `overlaps` do that by whole `runs` of windows. `spec` has the settings that all of them
//! read, `grid` says where windows lie, and `aggregate` computes their values. A `trailing` window has an operator of its own.

pub(crate) mod aggregate;
mod compile;
mod emitter;
mod global;
mod grid;
mod grid_windows;
mod length;
mod operator;
mod options;
mod overlaps;
mod panes;
mod rule;
mod runs;
mod sessions;
mod span;
mod spec;
mod state;
mod trailing;

pub use compile::aggregate_type;
pub use grid::GridShape;
pub use options::{CalendarZone, WindowRule, WindowType};
pub use rule::TYPE;
pub(crate) use span::Span;
pub use spec::Emit;
pub use trailing::Frame;
