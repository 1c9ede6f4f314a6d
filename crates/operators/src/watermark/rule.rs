//! The `watermark` block.

use pipeline_api::{Options, Place, Selector};

use crate::help;
use crate::time::{read_length, read_length_or_zero};

/// Lengths of time are in microseconds.
pub struct WatermarkRule {
    pub tables: Selector,
    pub place: Place,
    pub column: String,
    pub column_place: Place,
    pub delay: i64,
    pub idle_timeout: Option<i64>,
    pub advances_when_idle: bool,
    pub max_ahead: Option<i64>,
}

impl WatermarkRule {
    pub fn read(options: &mut Options) -> Option<Self> {
        options.explain(help::WATERMARK);
        let tables = options.require("source-table", "orders").selector("source-table");
        let column = options.require("column", "placed_at").text("column");
        options.node("description");
        let delay = read_length_or_zero(options, "delay").unwrap_or(0);
        let idle_timeout = read_length(options, "idle-timeout");
        let advances_when_idle = options.flag("advance-when-idle").unwrap_or(false);
        if advances_when_idle {
            options.require("idle-timeout", "1m");
        }
        let max_ahead = read_length(options, "max-ahead");
        Some(Self {
            tables: tables?,
            place: options.place("source-table"),
            column: column?.trim().trim_matches('`').to_owned(),
            column_place: options.place("column"),
            delay,
            idle_timeout,
            advances_when_idle,
            max_ahead,
        })
    }
}
