//! What the commands print.
//!
//! `report` turns problems into text. `logging` writes lines to standard error, and `progress` draws beneath them.

pub mod columns;
pub mod logging;
pub mod progress;
pub mod report;
