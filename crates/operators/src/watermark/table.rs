//! A table's watermark, from those of its partitions.
//!
//! **Invariant.** It never goes back, unless a run finds it stored far ahead of the clock. A checkpoint holds it with each
//! partition's latest time; which partitions are idle is found out again.

mod status;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use arrow_array::{Array, TimestampMicrosecondArray};
use pipeline_api::calendar::MICROS_PER_SECOND;
use pipeline_api::{ChangeBatch, Partition, TableId, now_micros, text};
use serde::{Deserialize, Serialize};

use crate::window::{BEGINNING, EVENT_TIMES, WatermarkRule};
pub use status::{PartitionWatermark, WatermarkStatus};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timeline {
    Live,
    Recorded,
}

impl Timeline {
    pub fn of(source: pipeline_api::SourceProperties) -> Self {
        if source.is_stateless() { Self::Recorded } else { Self::Live }
    }
}

/// The partition that is furthest on counts as idle this much later. Where all fall silent at once, its time then holds.
const LEADER_GRACE: Duration = Duration::from_secs(2);
/// A partition is paused when it is this far ahead, or `delay` if that is longer.
const LEAST_DRIFT: i64 = 600 * MICROS_PER_SECOND;
/// Without `max-ahead`, a row that is further ahead of the clock moves no watermark.
const TRUSTED_AHEAD: i64 = 24 * 3600 * MICROS_PER_SECOND;
const STALL: Duration = Duration::from_secs(5);
const STALL_REMINDER: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredWatermark {
    watermark: i64,
    /// By the partition's name.
    latest: BTreeMap<String, i64>,
}

#[derive(Debug)]
struct Track {
    /// Empty for a table that is one log.
    name: String,
    latest: i64,
    has_backlog: bool,
    has_ended: bool,
    is_idle: bool,
    /// See [`Partition::looked_at`].
    looked_at: Option<Instant>,
    is_paused: bool,
    /// Since the last look at the clock.
    has_shown_rows: bool,
    active_at: Instant,
}

pub struct Watermark {
    pub table: TableId,
    pub value: i64,
    delay: i64,
    idle_timeout: Option<Duration>,
    max_ahead: Option<i64>,
    /// Files and fixtures have no clock that a row could be ahead of.
    has_clock: bool,
    /// The rows of this run that were too far ahead to move it.
    rows_ahead: u64,
    /// By [`pipeline_api::Change::partition`].
    tracks: BTreeMap<u32, Track>,
    saved: BTreeMap<String, i64>,
    is_copying: bool,
    /// The value at the last look, and when the log may next say that it stands still there.
    stall: (i64, Instant),
}

fn shown(time: i64) -> String {
    let mut text = Vec::new();
    text::timestamp(time.clamp(EVENT_TIMES.start, EVENT_TIMES.end), false, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

impl Track {
    fn new(now: Instant) -> Self {
        Self {
            name: String::new(),
            latest: BEGINNING,
            has_backlog: false,
            has_ended: false,
            is_idle: false,
            looked_at: None,
            is_paused: false,
            has_shown_rows: false,
            active_at: now,
        }
    }

    fn counts(&self) -> bool {
        !self.is_idle && !self.has_ended
    }
}

impl Watermark {
    pub fn new(
        table: &TableId,
        rule: &WatermarkRule,
        saved: Option<&StoredWatermark>,
        has_clock: bool,
        now: Instant,
    ) -> Self {
        let value = saved.map_or(BEGINNING, |saved| saved.watermark);
        let mut watermark = Self {
            table: table.clone(),
            value,
            delay: rule.delay,
            idle_timeout: rule.idle_timeout.map(|micros| Duration::from_micros(micros as u64)),
            max_ahead: rule.max_ahead,
            has_clock,
            rows_ahead: 0,
            tracks: BTreeMap::new(),
            saved: saved.map(|saved| saved.latest.clone()).unwrap_or_default(),
            is_copying: false,
            stall: (value, now + STALL),
        };
        let limit = watermark.limit();
        watermark.saved.retain(|_, latest| *latest <= limit);
        if value > limit {
            tracing::warn!(
                "the stored watermark of {table}, {}, is far ahead of the clock, and is dropped",
                shown(value)
            );
            watermark.value = BEGINNING;
        }
        watermark
    }

    pub fn store(&self) -> StoredWatermark {
        let mut latest = self.saved.clone();
        latest.extend(self.tracks.values().map(|track| (track.name.clone(), track.latest)));
        StoredWatermark { watermark: self.value, latest }
    }

    pub fn figures(&self) -> WatermarkStatus {
        let time = |micros: i64| EVENT_TIMES.contains(&micros).then(|| micros as f64 / 1e6);
        let partition = |track: &Track| PartitionWatermark {
            name: track.name.clone(),
            time: time(track.latest.saturating_sub(self.delay)),
            idle: track.is_idle,
        };
        WatermarkStatus { time: time(self.value), partitions: self.tracks.values().map(partition).collect() }
    }

    /// A later row is set aside, as `max-ahead` says.
    pub fn horizon(&self) -> i64 {
        self.max_ahead.map_or(i64::MAX, |ahead| now_micros() + ahead)
    }

    /// A later row does not move it.
    pub fn limit(&self) -> i64 {
        if self.has_clock && self.max_ahead.is_none() { now_micros() + TRUSTED_AHEAD } else { self.horizon() }
    }

    /// Whether all its partitions have been silent for the `idle-timeout`.
    pub fn is_idle(&self) -> bool {
        !self.is_copying && self.tracks.values().any(|track| track.is_idle) && !self.tracks.values().any(Track::counts)
    }

    fn report_row_ahead(&mut self, time: i64) {
        self.rows_ahead += 1;
        if self.max_ahead.is_none() && self.rows_ahead.checked_ilog10() != (self.rows_ahead - 1).checked_ilog10() {
            tracing::warn!(
                "a row of {} has the event time {}, over a day ahead of the clock. It counts, and moves no watermark ({} so far). If such times are right, set `max-ahead`",
                self.table,
                shown(time),
                self.rows_ahead
            );
        }
    }

    /// Returns the least time of the partitions that count.
    fn advance(&mut self) -> i64 {
        let least = self.tracks.values().filter(|track| track.counts()).map(|track| track.latest).min();
        if let Some(least) = least.filter(|_| !self.is_copying) {
            self.value = self.value.max(least.saturating_sub(self.delay));
        }
        least.unwrap_or(i64::MAX)
    }

    /// Returns the watermark before each change. `times` has an entry for each row.
    pub fn observe(&mut self, batch: &ChangeBatch, times: &TimestampMicrosecondArray, horizon: i64) -> Vec<i64> {
        let mut least = self.advance();
        let now = Instant::now();
        let limit = self.limit().min(horizon);
        let observe = |change: pipeline_api::Change| {
            let before = self.value;
            let track = self.tracks.entry(change.partition).or_insert_with(|| Track::new(now));
            let time = change
                .new
                .map(|row| row as usize)
                .filter(|&row| times.is_valid(row) && !change.precedes_read)
                .map(|row| times.value(row));
            let was_idle = std::mem::take(&mut track.is_idle);
            let was_least = track.latest <= least;
            let time = time.filter(|time| *time > track.latest && EVENT_TIMES.contains(time));
            let ahead = time.filter(|time| *time > limit);
            let time = time.filter(|time| *time <= limit);
            (track.latest, track.has_shown_rows) = (time.unwrap_or(track.latest), true);
            if let Some(ahead) = ahead {
                self.report_row_ahead(ahead);
            }
            if was_idle || (was_least && time.is_some()) {
                least = self.advance();
            }
            before
        };
        batch.iter().map(observe).collect()
    }

    /// Takes in how the source stands, between two of its steps. Each partition comes with its index.
    pub fn look(&mut self, partitions: &[(u32, &Partition)], is_copying: bool, now: Instant) {
        for &(index, partition) in partitions.iter().filter(|(_, partition)| partition.table == self.table) {
            let track = self.tracks.entry(index).or_insert_with(|| Track::new(now));
            track.name.clone_from(&partition.name);
            (track.has_backlog, track.has_ended) = (partition.has_backlog, partition.has_ended);
            track.looked_at = partition.looked_at;
        }
        if self.tracks.is_empty() {
            self.tracks.insert(0, Track::new(now));
        }
        for track in self.tracks.values_mut() {
            track.latest = track.latest.max(self.saved.remove(&track.name).unwrap_or(BEGINNING));
            if std::mem::take(&mut track.has_shown_rows) || track.has_backlog || track.is_paused {
                (track.active_at, track.is_idle) = (now, false);
            }
        }
        self.is_copying = is_copying;
        self.advance();
        let Some(timeout) = self.idle_timeout else { return };
        let leading = self.tracks.values().map(|track| track.latest).max();
        for is_leader in [false, true] {
            let patience = if is_leader { timeout + LEADER_GRACE } else { timeout };
            for track in self.tracks.values_mut().filter(|track| (Some(track.latest) == leading) == is_leader) {
                track.is_idle |= track.looked_at.unwrap_or(now) >= track.active_at + patience;
            }
            self.advance();
        }
    }

    /// What holds it, if that has kept it behind `leading` for a while. It is told again only after some minutes.
    fn explain_stall(&mut self, leading: i64, now: Instant) -> Option<String> {
        let slowest = self.tracks.values().min_by_key(|track| (!track.counts(), track.latest))?;
        let is_held = !self.is_copying
            && !slowest.has_backlog
            && leading.saturating_sub(self.delay) > self.value
            && slowest.latest < leading;
        if !is_held || self.value != self.stall.0 {
            self.stall = (self.value, now + STALL);
        }
        if now < self.stall.1 {
            return None;
        }
        self.stall.1 = now + STALL_REMINDER;
        let shown = match slowest.latest {
            BEGINNING => "no row yet".to_owned(),
            latest => format!("nothing after {}", shown(latest)),
        };
        let has_others = self.tracks.values().any(|track| track.latest > slowest.latest);
        let holder = if slowest.name.is_empty() {
            format!("table {}", self.table)
        } else {
            format!("{} of table {}", slowest.name, self.table)
        };
        let way_on = match self.idle_timeout {
            None if has_others => {
                "Set `idle-timeout` in the table's `watermark` block to go on without a silent partition".to_owned()
            }
            Some(timeout) if has_others && slowest.counts() => {
                format!("It is passed over once it has been silent for its `idle-timeout` of {timeout:?}")
            }
            _ => "Only a later row of that table moves it, such as a heartbeat row that a transform filters out"
                .to_owned(),
        };
        Some(format!("results are held back: the watermark waits for {holder}, which has shown {shown}. {way_on}"))
    }
}

/// For tables that are joined, or one alone: says what holds their watermark, and returns the partitions that are so far
/// ahead of one with a backlog that reading them would only fill the state.
pub fn hold_back(tables: &mut [&mut Watermark], now: Instant) -> Vec<u32> {
    let leading =
        tables.iter().flat_map(|table| table.tracks.values()).map(|track| track.latest).max().unwrap_or(BEGINNING);
    if let Some(stall) = tables
        .iter_mut()
        .filter(|table| !table.is_idle())
        .min_by_key(|table| table.value)
        .and_then(|table| table.explain_stall(leading, now))
    {
        tracing::warn!("{stall}");
    }
    let waiting = tables.iter().flat_map(|table| table.tracks.values()).filter(|track| track.has_backlog);
    let slowest = waiting.map(|track| track.latest).min();
    let mut paused = Vec::new();
    for table in tables {
        for (index, track) in &mut table.tracks {
            track.is_paused = slowest.is_some_and(|slowest| track.latest > slowest + table.delay.max(LEAST_DRIFT));
            paused.extend(track.is_paused.then_some(*index));
        }
    }
    paused
}

#[cfg(test)]
mod tests {
    use pipeline_api::{Place, Selector};

    use super::*;

    /// Partitions `ahead` and `behind`, each idle after a second.
    fn watermark(ahead: i64, start: Instant) -> Watermark {
        let place = Place { line: 1, column: 1 };
        let rule = WatermarkRule {
            tables: Selector::default(),
            place,
            column: String::new(),
            column_place: place,
            delay: 0,
            idle_timeout: Some(MICROS_PER_SECOND),
            max_ahead: None,
        };
        let latest = [("ahead".to_owned(), ahead), ("behind".to_owned(), 0)].into();
        Watermark::new(&TableId::new(["t"]), &rule, Some(&StoredWatermark { watermark: 0, latest }), true, start)
    }

    fn partition(name: &str, has_backlog: bool, looked_at: Option<Instant>) -> Partition {
        Partition {
            table: TableId::new(["t"]),
            number: 0,
            name: name.to_owned(),
            has_backlog,
            has_ended: false,
            looked_at,
        }
    }

    #[test]
    fn a_paused_partition_is_not_idle_however_long_it_waits() {
        let start = Instant::now();
        let mut watermark = watermark(2 * LEAST_DRIFT, start);
        for now in [start, start + Duration::from_secs(3600)] {
            watermark.look(&[(0, &partition("ahead", false, None)), (1, &partition("behind", true, None))], false, now);
            assert_eq!(hold_back(&mut [&mut watermark], now), [0]);
        }
        assert!(watermark.tracks.values().all(Track::counts));
    }

    #[test]
    fn silence_counts_only_until_the_source_last_looked() {
        let start = Instant::now();
        let mut watermark = watermark(7, start);
        let later = start + Duration::from_secs(3600);
        for (looked_at, now, expected) in [(start, start, 0), (start, later, 0), (later, later, 7)] {
            let ahead = partition("ahead", true, Some(now));
            let behind = partition("behind", false, Some(looked_at));
            watermark.look(&[(0, &ahead), (1, &behind)], false, now);
            assert_eq!(watermark.value, expected);
        }
    }
}
