//! Revises the windows of a hop or a cumulate by the run, and not one by one.
//!
//! **Invariant.** No window is in two revisions. A change that waits has the cells and the time that it was made with.
//!
//! **Crashes.** Both lists are empty after [`Overlaps::push_waiting`], which comes before every checkpoint.

use std::collections::BTreeMap;

use ahash::HashMap;
use pipeline_api::Result;
use pipeline_state::bytes::Key;

use super::grid::Grid;
use super::runs::{Run, runs};
use super::span::WindowRange;
use super::spec::{Emit, WindowSpec};
use super::state::{GroupWindow, MATCHED, raw_result};
use crate::operator::{Context, Stamp};

/// The columns of a raw result that hold its window's start and end.
const BOUNDS: [usize; 2] = [0, 1];
/// The changes that wait may stand for about this many results.
const MOST_WAITING_WINDOWS: i64 = 1 << 17;
const MOST_WAITING_RUNS: usize = 4096;

#[derive(Debug, Clone)]
pub struct Overlaps {
    grid: Grid,
    /// The windows that are changing, in the order of their first change.
    revisions: Vec<Revision>,
    /// For each group, the ends of the windows in `revisions`: from each key up to its value.
    changing: HashMap<Key, BTreeMap<i64, i64>>,
    changing_windows: i64,
    /// The changes that `having` is asked about once for each run, so that it is not asked about each window.
    waiting: Vec<RunChange>,
    waiting_windows: i64,
}

#[derive(Debug, Clone)]
struct Revision {
    group: Key,
    /// The start of a pane that all these windows hold.
    shared: i64,
    windows: WindowRange,
    /// The results that had gone out.
    old: Vec<Run>,
}

#[derive(Debug, Clone)]
struct RunChange {
    group: Key,
    windows: WindowRange,
    old: Option<Vec<u8>>,
    new: Option<Vec<u8>>,
    stamp: Stamp,
}

impl Overlaps {
    pub fn new(grid: Grid) -> Self {
        Self {
            grid,
            revisions: Vec::new(),
            changing: HashMap::default(),
            changing_windows: 0,
            waiting: Vec::new(),
            waiting_windows: 0,
        }
    }

    /// This must be called before the pane that starts at `shared` changes, with its windows whose results can be revised.
    pub fn will_change(
        &mut self,
        spec: &WindowSpec,
        context: &Context,
        group: &[u8],
        shared: i64,
        windows: WindowRange,
    ) -> Result<()> {
        let changing = self.changing.entry(Key::from_slice(group)).or_default();
        let mut gaps = Vec::new();
        let mut from = windows.first.end;
        for (&start, &until) in changing.range(..windows.until).filter(|(_, until)| **until > windows.first.end) {
            gaps.extend(self.grid.ending_between(from, start));
            from = until;
        }
        gaps.extend(self.grid.ending_between(from, windows.until));

        for windows in gaps {
            changing.insert(windows.first.end, windows.until);
            self.changing_windows += self.grid.count(windows);
            let old = match spec.emit {
                Emit::FirstMatch => vec![Run { windows, aggregates: None }],
                _ => runs(self.grid, &spec.aggregates, &context.store, group, shared, windows)?,
            };
            self.revisions.push(Revision { group: Key::from_slice(group), shared, windows, old });
        }
        Ok(())
    }

    /// About how many windows have changed since their results were last pushed.
    pub fn pending_revisions(&self) -> usize {
        self.changing_windows as usize
    }

    /// Pushes the changes of the windows that have changed, or has them wait. With `first-match`, each window that is
    /// pushed is added to `candidates`.
    pub fn push_revisions(
        &mut self,
        spec: &WindowSpec,
        context: &mut Context,
        candidates: &mut Vec<GroupWindow>,
    ) -> Result<()> {
        self.changing.clear();
        self.changing_windows = 0;
        for Revision { group, shared, windows, old } in std::mem::take(&mut self.revisions) {
            let new = runs(self.grid, &spec.aggregates, &context.store, &group, shared, windows)?;
            let mut old = old.iter().peekable();
            let mut new = new.iter().peekable();
            let mut from = windows.first.end;
            while let (Some(before), Some(after)) = (old.peek().copied(), new.peek().copied()) {
                let until = before.windows.until.min(after.windows.until);
                if let Some(windows) = self.grid.ending_between(from, until)
                    && before.aggregates != after.aggregates
                {
                    let old = before.aggregates.clone();
                    let new = after.aggregates.clone();
                    let stamp = context.results.stamp();
                    self.waiting.push(RunChange { group: group.clone(), windows, old, new, stamp });
                    self.waiting_windows += self.grid.count(windows);
                }
                old.next_if(|run| run.windows.until == until);
                new.next_if(|run| run.windows.until == until);
                from = until;
            }
        }

        let can_wait = self.waiting_windows < MOST_WAITING_WINDOWS && self.waiting.len() < MOST_WAITING_RUNS;
        if can_wait && context.results.can_probe(&BOUNDS) {
            Ok(())
        } else {
            self.push_waiting(spec, context, candidates)
        }
    }

    /// Pushes a change for each window of each run that `having` does not rule out as a whole.
    pub fn push_waiting(
        &mut self,
        spec: &WindowSpec,
        context: &mut Context,
        candidates: &mut Vec<GroupWindow>,
    ) -> Result<()> {
        let mut waiting = std::mem::take(&mut self.waiting);
        self.waiting_windows = 0;
        if !waiting.is_empty() && context.results.can_probe(&BOUNDS) {
            let samples = waiting.iter().flat_map(|change| {
                let aggregates = [&change.old, &change.new].into_iter().flatten();
                aggregates.map(|aggregates| raw_result(Some(change.windows.first), &change.group, aggregates))
            });
            let mut passes = context.results.probe(samples)?.into_iter();
            waiting.retain(|change| {
                let samples = usize::from(change.old.is_some()) + usize::from(change.new.is_some());
                passes.by_ref().take(samples).filter(|passes| *passes).count() > 0
            });
        }

        let mut matched = Vec::new();
        for RunChange { group, windows, old, new, stamp } in waiting {
            matched.clear();
            if spec.emit == Emit::FirstMatch {
                MATCHED.scan(&context.store, &group, windows.first.end, |end, _| {
                    matched.extend((end < windows.until).then_some(end));
                    end < windows.until
                })?;
            }
            for span in self.grid.each_of(windows).filter(|span| matched.binary_search(&span.end).is_err()) {
                let result = |aggregates: &Vec<u8>| raw_result(Some(span), &group, aggregates);
                let old = old.as_ref().map(result);
                let new = new.as_ref().map(result);
                context.results.push_stamped(old.as_deref(), new.as_deref(), span.end - 1, stamp);
                if spec.emit == Emit::FirstMatch {
                    candidates.push(GroupWindow { group: group.clone(), span });
                }
            }
        }
        Ok(())
    }

    /// Gives the results of the windows that were to change again, as they are.
    pub fn restate(&mut self, context: &mut Context) {
        self.changing.clear();
        self.changing_windows = 0;
        for Revision { group, old, .. } in self.revisions.drain(..) {
            for Run { windows, aggregates } in old {
                let Some(aggregates) = aggregates else { continue };
                for span in self.grid.each_of(windows) {
                    context.results.restate(&raw_result(Some(span), &group, &aggregates), span.end - 1);
                }
            }
        }
    }
}
