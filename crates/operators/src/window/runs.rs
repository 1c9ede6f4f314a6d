//! The results of many overlapping windows at once. Neighbours that have the same panes have the same aggregates, so a
//! key with few rows has few *runs* of them, however many windows there are.

use pipeline_api::Result;
use pipeline_state::StateStore;

use super::aggregate::{Accumulator, Aggregates};
use super::grid::Grid;
use super::span::WindowRange;
use super::state::PANES;

/// Windows with equal results, but for their bounds.
#[derive(Debug, Clone)]
pub struct Run {
    pub windows: WindowRange,
    /// The cells of the aggregates. Windows without rows have none.
    pub aggregates: Option<Vec<u8>>,
}

/// The runs that `windows` fall into, in order. Each of those windows holds the pane that starts at `shared`.
pub fn runs(
    grid: Grid,
    aggregates: &Aggregates,
    store: &StateStore,
    group: &[u8],
    shared: i64,
    windows: WindowRange,
) -> Result<Vec<Run>> {
    let mut starts = Vec::new();
    let mut panes = Vec::new();
    PANES.scan(store, group, windows.first.start, |start, pane| {
        let is_inside = start < windows.until - 1;
        if is_inside {
            starts.push(start);
            panes.push(pane.to_owned());
        }
        is_inside
    })?;
    let mut merger = Merger::new(aggregates, &panes, starts.partition_point(|start| *start < shared));

    let mut runs = Vec::new();
    let mut rest = Some(windows);
    while let Some(WindowRange { first, .. }) = rest {
        let [from, to] = [first.start, first.end].map(|bound| starts.partition_point(|start| *start < bound));
        let loses_pane_at = starts[from..to].first().map(|start| grid.last_window_end(grid.pane(*start)) + 1);
        let gains_pane_at = starts.get(to).map(|start| grid.window_after(*start).end);
        let until = loses_pane_at.into_iter().chain(gains_pane_at).fold(windows.until, i64::min);

        let accumulator = merger.merge(from, to);
        let mut cells = (!accumulator.is_empty()).then(Vec::new);
        if let Some(cells) = &mut cells {
            aggregates.put_results(store, &accumulator, group, first, cells)?;
        }
        runs.push(Run { windows: WindowRange { first, until }, aggregates: cells });
        rest = grid.ending_between(until, windows.until);
    }
    Ok(runs)
}

/// Merges ranges of panes that move only forwards, and that all reach to one `middle`. That takes each pane once.
struct Merger<'a> {
    aggregates: &'a Aggregates,
    panes: &'a [Accumulator],
    /// For each pane before the middle, all from it to the middle.
    tails: Vec<Accumulator>,
    /// The panes from `head_range.0` up to `head_range.1`.
    head: Accumulator,
    head_range: (usize, usize),
}

impl<'a> Merger<'a> {
    fn new(aggregates: &'a Aggregates, panes: &'a [Accumulator], middle: usize) -> Self {
        // A rounded sum must be added up from the left, as it is wherever else its window is computed.
        let middle = if aggregates.depend_on_order() { 0 } else { middle };
        let mut tails = Vec::<Accumulator>::with_capacity(middle);
        for pane in panes[..middle].iter().rev() {
            let mut tail = pane.to_owned();
            tails.last().into_iter().for_each(|later| aggregates.merge(&mut tail, later.view()));
            tails.push(tail);
        }
        tails.reverse();
        Self { aggregates, panes, tails, head: Accumulator::default(), head_range: (middle, middle) }
    }

    fn merge(&mut self, from: usize, to: usize) -> Accumulator {
        if from > self.head_range.0 {
            self.head = Accumulator::default();
            self.head_range = (from, from);
        }
        for pane in &self.panes[self.head_range.1..to] {
            self.aggregates.merge(&mut self.head, pane.view());
        }
        self.head_range.1 = to;

        let mut all = self.tails.get(from).map(Accumulator::to_owned).unwrap_or_default();
        if !self.head.is_empty() {
            self.aggregates.merge(&mut all, self.head.view());
        }
        all
    }
}
