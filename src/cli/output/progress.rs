//! Shows how a run is getting on: as bars on a terminal, and otherwise as log lines.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use pipeline_api::counted;
use pipeline_runtime::monitor::{Monitor, Phase, SnapshotStatus, Status};

use super::logging::{self, BARS};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Further tables are counted in the last line.
const MOST_BARS: usize = 12;
const TOTAL_LABEL: &str = "all tables";

/// Runs until it is aborted.
pub async fn show(monitor: Arc<Monitor>) {
    if BARS.is_hidden() || logging::is_json() { log_progress(&monitor).await } else { draw_progress(&monitor).await }
}

/// Measures changes a second.
struct Rate {
    changes: u64,
    measured_at: Instant,
}

impl Rate {
    fn starting_at(changes: u64) -> Self {
        Self { changes, measured_at: Instant::now() }
    }

    /// The rate since the last call.
    fn measure(&mut self, changes: u64) -> HumanCount {
        let last = std::mem::replace(self, Self::starting_at(changes));
        HumanCount(((changes - last.changes) as f64 / last.measured_at.elapsed().as_secs_f64()).round() as u64)
    }
}

fn summary(status: &Status, rate: &HumanCount) -> String {
    if !matches!(status.phase, Phase::Copying | Phase::Streaming) {
        return status.phase.name();
    }
    let phase = match status.copies.len() {
        0 => "streaming".to_owned(),
        count => format!("copying {}", counted(count, "table")),
    };
    let waiting = match status.copies.iter().filter(|snapshot| snapshot.rows == 0).count() {
        0 => String::new(),
        count => format!(" ({count} waiting)"),
    };
    let lag = status.lag_seconds.unwrap_or(0.0);
    format!("{phase}{waiting}: {rate} changes/s, lag {lag:.1}s, {} so far", HumanCount(status.changes))
}

async fn log_progress(monitor: &Monitor) {
    let mut rate = Rate::starting_at(0);
    loop {
        tokio::time::sleep(LOG_INTERVAL).await;
        let status = monitor.status_without_tables();
        let has_moved = status.changes > rate.changes;
        let measured = rate.measure(status.changes);
        if !has_moved {
            continue;
        }

        for snapshot in status.copies.iter().filter(|snapshot| snapshot.rows > 0) {
            tracing::info!(
                "{}: {} of about {}",
                snapshot.table,
                HumanCount(snapshot.rows),
                counted(snapshot.estimated_rows, "row")
            );
        }
        tracing::info!("{}", summary(&status, &measured));
    }
}

/// A bar for each table whose rows are coming, and one for all tables together.
struct SnapshotBars {
    /// The bars stand above this line.
    summary: ProgressBar,
    tables: BTreeMap<String, ProgressBar>,
    total: Option<ProgressBar>,
    /// The last figures of each table since there was no snapshot at all. Finished tables still count in the total.
    seen: BTreeMap<String, SnapshotStatus>,
}

impl SnapshotBars {
    fn update(&mut self, snapshots: &[SnapshotStatus]) {
        for snapshot in self.seen.values_mut() {
            snapshot.estimated_rows = snapshot.rows;
        }
        self.seen.extend(snapshots.iter().map(|snapshot| (snapshot.table.clone(), snapshot.clone())));
        if snapshots.is_empty() {
            self.seen.clear();
        }

        let name_width = self.seen.keys().map(|table| table.chars().count()).max().unwrap_or(0).max(TOTAL_LABEL.len());
        if self.seen.len() > 1 {
            let rows = self.seen.values().map(|snapshot| snapshot.rows).sum();
            let total = self.total.get_or_insert_with(|| new_bar(rows, &self.summary));
            set_bar(
                total,
                &format!("{TOTAL_LABEL:name_width$}"),
                rows,
                self.seen.values().map(|snapshot| snapshot.estimated_rows).sum(),
            );
        } else {
            self.total = None;
        }

        let active: Vec<&SnapshotStatus> =
            snapshots.iter().filter(|snapshot| snapshot.rows > 0).take(MOST_BARS).collect();
        self.tables.retain(|table, _| active.iter().any(|snapshot| snapshot.table == *table));
        for SnapshotStatus { table, rows, estimated_rows } in active {
            let above = self.total.as_ref().unwrap_or(&self.summary);
            let bar = self.tables.entry(table.clone()).or_insert_with(|| new_bar(*rows, above));
            set_bar(bar, &format!("{table:name_width$}"), *rows, *estimated_rows);
        }
    }
}

fn new_bar(rows: u64, above: &ProgressBar) -> ProgressBar {
    let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{}/s", HumanCount(state.per_sec() as u64));
    };
    // Without a rate, or past the estimate, the time that is left is not known.
    let time_left = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        if state.eta() >= Duration::from_secs(1) {
            let _ = write!(out, "{:#} left", HumanDuration(state.eta()));
        }
    };
    let template = "{prefix} {wide_bar} {human_pos:>11}/{human_len:11} {rate:>11} {time_left:>8}";
    let style = ProgressStyle::with_template(template).expect("the template is fixed");

    let bar = ProgressBar::new(0).with_style(style.with_key("rate", rate).with_key("time_left", time_left));
    let bar = BARS.insert_before(above, bar.with_position(rows).with_finish(ProgressFinish::AndClear));
    bar.reset_eta();
    bar
}

fn set_bar(bar: &ProgressBar, label: &str, rows: u64, estimated_rows: u64) {
    bar.set_prefix(label.to_owned());
    bar.set_length(estimated_rows.max(1));
    bar.set_position(rows);
}

async fn draw_progress(monitor: &Monitor) {
    let line = BARS.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
    let mut bars = SnapshotBars { summary: line, tables: BTreeMap::new(), total: None, seen: BTreeMap::new() };
    let mut rate = Rate::starting_at(0);
    let mut shown_rate = HumanCount(0);
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let status = monitor.status_without_tables();
        bars.update(&status.copies);
        if rate.measured_at.elapsed() >= Duration::from_secs(1) {
            shown_rate = rate.measure(status.changes);
        }
        bars.summary.set_message(summary(&status, &shown_rate));
    }
}
