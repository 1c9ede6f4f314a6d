//! Shows how a run is getting on: as bars on a terminal, and otherwise as log lines.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use pipeline_runtime::monitor::{Monitor, Phase, SnapshotStatus, Status};

use super::logging::{self, BARS};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Further tables are counted in the last line.
const MOST_BARS: usize = 12;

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
        1 => "copying 1 table".to_owned(),
        count => format!("copying {count} tables"),
    };
    format!(
        "{phase}: {rate} changes/s, lag {:.1}s, {} so far",
        status.lag_seconds.unwrap_or(0.0),
        HumanCount(status.changes)
    )
}

/// A snapshot's table and its rows so far.
pub fn describe_snapshot(snapshot: &SnapshotStatus) -> String {
    format!("{}: {} of about {} rows", snapshot.table, HumanCount(snapshot.rows), HumanCount(snapshot.estimated_rows))
}

async fn log_progress(monitor: &Monitor) {
    let mut rate = Rate::starting_at(0);
    loop {
        tokio::time::sleep(LOG_INTERVAL).await;
        let status = monitor.status();
        let has_moved = status.changes > rate.changes;
        let measured = rate.measure(status.changes);
        if !has_moved {
            continue;
        }

        for snapshot in status.copies.iter().filter(|snapshot| snapshot.rows > 0) {
            tracing::info!("{}", describe_snapshot(snapshot));
        }
        tracing::info!("{}", summary(&status, &measured));
    }
}

fn new_bar(snapshot: &SnapshotStatus, above: &ProgressBar) -> ProgressBar {
    let template = "{prefix:24!} {wide_bar} {human_pos:>11}/{human_len:11} {rate:>11} {eta:>4} left";
    let rows_per_second = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{}/s", HumanCount(state.per_sec() as u64));
    };
    let style =
        ProgressStyle::with_template(template).expect("the template is fixed").with_key("rate", rows_per_second);

    let bar = ProgressBar::new(0).with_style(style).with_prefix(snapshot.table.clone());
    let bar = BARS.insert_before(above, bar.with_position(snapshot.rows).with_finish(ProgressFinish::AndClear));
    bar.reset_eta();
    bar
}

async fn draw_progress(monitor: &Monitor) {
    let line = BARS.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
    let mut bars: BTreeMap<String, ProgressBar> = BTreeMap::new();
    let mut rate = Rate::starting_at(0);
    let mut shown_rate = HumanCount(0);
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let status = monitor.status();
        bars.retain(|table, _| status.copies.iter().any(|snapshot| snapshot.table == *table));
        for snapshot in status.copies.iter().take(MOST_BARS) {
            let bar = bars.entry(snapshot.table.clone()).or_insert_with(|| new_bar(snapshot, &line));
            bar.set_length(snapshot.estimated_rows.max(1));
            bar.set_position(snapshot.rows);
        }

        if rate.measured_at.elapsed() >= Duration::from_secs(1) {
            shown_rate = rate.measure(status.changes);
        }
        line.set_message(summary(&status, &shown_rate));
    }
}
