//! The settings of a running window operator.

use super::aggregate::Aggregates;
use super::grid::Grid;

/// The `allowed-lateness` with which no row is ever late.
pub const FOREVER: i64 = i64::MAX;

/// When a window's result goes out. Stored digests hold these numbers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Emit {
    OnClose = 0,
    OnChange = 1,
    /// The result goes out once, as soon as it passes `having`.
    FirstMatch = 2,
}

/// Where the windows lie in time.
#[derive(Debug, Clone, Copy)]
pub enum Layout {
    Grid(Grid),
    Sessions { gap: i64 },
    Global { ttl: Option<i64> },
}

#[derive(Debug, Clone)]
pub struct WindowSpec {
    pub layout: Layout,
    pub aggregates: Aggregates,
    pub emit: Emit,
    /// How long after its end a window still takes rows.
    pub lateness: i64,
}

impl WindowSpec {
    /// Whether each window is one pane, so that panes are only ever looked up by their keys.
    pub fn has_single_panes(&self) -> bool {
        match self.layout {
            Layout::Grid(grid) => grid.is_tumbling(),
            Layout::Sessions { .. } => false,
            Layout::Global { .. } => true,
        }
    }

    /// The grid, if its windows share panes.
    pub fn overlapping_grid(&self) -> Option<Grid> {
        match self.layout {
            Layout::Grid(grid) if !grid.is_tumbling() => Some(grid),
            _ => None,
        }
    }

    /// Whether a window with this end still takes rows.
    #[inline]
    pub fn takes_rows(&self, window_end: i64, watermark: i64) -> bool {
        window_end.saturating_add(self.lateness) > watermark
    }

    /// Whether a window's state is removed as soon as it closes.
    pub fn expires_on_close(&self) -> bool {
        self.emit == Emit::OnClose && self.lateness == 0
    }

    /// When the state of a window with this end is removed, if it ever is.
    pub fn expiry_time(&self, window_end: i64) -> Option<i64> {
        (self.lateness != FOREVER).then(|| window_end + self.lateness)
    }
}
