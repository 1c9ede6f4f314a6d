//! A table's watermark, from the times of its partitions.
//!
//! **Invariant.** The watermark never goes back, unless a run finds it stored far ahead of the clock.
//!
//! **Crashes.** A checkpoint holds the watermark and each partition's latest time. Which partitions are idle is found
//! out again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use arrow_array::{Array, TimestampMicrosecondArray};
use pipeline_api::calendar::MICROS_PER_SECOND;
use pipeline_api::{ChangeBatch, SourceProperties, TableId, now_micros, text};
use serde::{Deserialize, Serialize};

use super::partition::{IndexedPartition, PartitionTime};
use super::rule::WatermarkRule;
use super::status::{PartitionWatermark, WatermarkStatus};
use crate::time::{BEGINNING, EVENT_TIMES};

/// The partition that is furthest on counts as idle this much later. Where all fall silent at once, its time then holds.
const LEADER_GRACE: Duration = Duration::from_secs(2);
/// Without `max-ahead`, a row that is further ahead of the clock moves no watermark.
const TRUSTED_AHEAD: i64 = 24 * 3600 * MICROS_PER_SECOND;
const STALL_REPORT_DELAY: Duration = Duration::from_secs(5);
const STALL_REPORT_INTERVAL: Duration = Duration::from_secs(300);

/// How the rows' times relate to the clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timeline {
    /// Rows come as they happen, so one that is far ahead of the clock is a mistake.
    Live,
    /// Files and fixtures have no clock that a row could be ahead of.
    Recorded,
}

impl Timeline {
    pub fn of(source: SourceProperties) -> Self {
        if source.is_stateless() { Self::Recorded } else { Self::Live }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredWatermark {
    watermark: i64,
    /// The latest time of each partition, by its name.
    latest: BTreeMap<String, i64>,
}

pub struct Watermark {
    table: TableId,
    /// The source's tables that its rows come from. That is the table itself, unless a named transform makes it.
    pub sources: Vec<TableId>,
    value: i64,
    pub(super) delay: i64,
    idle_timeout: Option<Duration>,
    advances_when_idle: bool,
    /// When the watermark last moved on with the clock, if every partition has been idle since.
    drifted_at: Option<Instant>,
    max_ahead: Option<i64>,
    timeline: Timeline,
    /// The key is the [`pipeline_api::Change::partition`].
    pub(super) partitions: BTreeMap<u32, PartitionTime>,
    /// The stored times of the partitions that the source has not reported yet.
    saved_times: BTreeMap<String, i64>,
    /// A snapshot's rows come in no order of time, so the watermark stands still during one.
    is_in_snapshot: bool,
    /// How many rows of this run were too far ahead to move the watermark.
    rows_ahead: u64,
    stall: Stall,
}

struct Stall {
    /// The watermark when it was last checked.
    value: i64,
    /// When the log may next say that it stands still there.
    report_at: Instant,
}

impl Watermark {
    pub fn new(
        table: &TableId,
        rule: &WatermarkRule,
        saved: Option<&StoredWatermark>,
        timeline: Timeline,
        now: Instant,
    ) -> Self {
        let value = saved.map_or(BEGINNING, |saved| saved.watermark);
        let mut watermark = Self {
            table: table.clone(),
            sources: vec![table.clone()],
            value,
            delay: rule.delay,
            idle_timeout: rule.idle_timeout.map(|micros| Duration::from_micros(micros as u64)),
            advances_when_idle: rule.advances_when_idle,
            drifted_at: None,
            max_ahead: rule.max_ahead,
            timeline,
            partitions: BTreeMap::new(),
            saved_times: saved.map(|saved| saved.latest.clone()).unwrap_or_default(),
            is_in_snapshot: false,
            rows_ahead: 0,
            stall: Stall { value, report_at: now + STALL_REPORT_DELAY },
        };

        let limit = watermark.limit();
        watermark.saved_times.retain(|_, latest| *latest <= limit);
        if value > limit {
            let time = format_time(value);
            tracing::warn!("the stored watermark of {table}, {time}, is far ahead of the clock, and is dropped");
            watermark.value = BEGINNING;
        }
        watermark
    }

    pub fn value(&self) -> i64 {
        self.value
    }

    pub fn checkpoint(&self) -> StoredWatermark {
        let mut latest = self.saved_times.clone();
        latest.extend(self.partitions.values().map(|partition| (partition.name.clone(), partition.latest)));
        StoredWatermark { watermark: self.value, latest }
    }

    pub fn status(&self) -> WatermarkStatus {
        let seconds = |micros: i64| EVENT_TIMES.contains(&micros).then(|| micros as f64 / 1e6);
        let partition_status = |partition: &PartitionTime| PartitionWatermark {
            name: partition.name.clone(),
            time: seconds(partition.latest.saturating_sub(self.delay)),
            idle: partition.is_idle,
        };
        WatermarkStatus {
            time: seconds(self.value),
            partitions: self.partitions.values().map(partition_status).collect(),
        }
    }

    /// A row with a later time is set aside, as `max-ahead` says.
    pub fn horizon(&self) -> i64 {
        self.max_ahead.map_or(i64::MAX, |ahead| now_micros() + ahead)
    }

    /// A row with a later time does not move the watermark.
    pub fn limit(&self) -> i64 {
        match (self.timeline, self.max_ahead) {
            (Timeline::Live, None) => now_micros() + TRUSTED_AHEAD,
            _ => self.horizon(),
        }
    }

    /// Whether all partitions have been silent for the `idle-timeout`.
    pub fn is_idle(&self) -> bool {
        !self.is_in_snapshot
            && self.partitions.values().any(|partition| partition.is_idle)
            && !self.partitions.values().any(PartitionTime::holds_watermark)
    }

    /// Returns the watermark before each change. `times` has an entry for each row.
    pub fn observe_batch(&mut self, batch: &ChangeBatch, times: &TimestampMicrosecondArray, horizon: i64) -> Vec<i64> {
        let mut slowest_time = self.advance();
        let now = Instant::now();
        let limit = self.limit().min(horizon);

        let mut watermarks = Vec::with_capacity(batch.len());
        for change in batch.iter() {
            watermarks.push(self.value);
            let partition = self.partitions.entry(change.partition).or_insert_with(|| PartitionTime::new(now));
            partition.has_new_rows = true;
            let mut may_advance = std::mem::take(&mut partition.is_idle);

            let row = change.new.map(|row| row as usize).filter(|&row| times.is_valid(row) && !change.precedes_read);
            match row.map(|row| times.value(row)) {
                Some(time) if time <= partition.latest || !EVENT_TIMES.contains(&time) => {}
                Some(time) if time > limit => self.report_row_ahead(time),
                Some(time) => {
                    may_advance |= partition.latest <= slowest_time;
                    partition.latest = time;
                }
                None => {}
            }
            if may_advance {
                slowest_time = self.advance();
            }
        }
        watermarks
    }

    /// Takes in how the source stands, between two of its steps. The partitions of other tables are passed over.
    pub fn observe_source(&mut self, partitions: &[IndexedPartition], is_in_snapshot: bool, now: Instant) {
        for &IndexedPartition { index, partition } in partitions {
            if self.sources.contains(&partition.table) {
                self.partitions.entry(index).or_insert_with(|| PartitionTime::new(now)).observe(partition);
            }
        }
        if self.partitions.is_empty() {
            self.partitions.insert(0, PartitionTime::new(now));
        }

        for partition in self.partitions.values_mut() {
            if let Some(saved) = self.saved_times.remove(&partition.name) {
                partition.latest = partition.latest.max(saved);
            }
            if std::mem::take(&mut partition.has_new_rows) || partition.has_backlog || partition.is_paused {
                partition.active_at = now;
                partition.is_idle = false;
            }
        }
        self.is_in_snapshot = is_in_snapshot;
        self.advance();
        if let Some(timeout) = self.idle_timeout {
            self.mark_idle_partitions(timeout, now);
        }
        self.drift(now);
    }

    /// Moves on by the time for which the source has seen every partition stay silent. It does not jump to the clock's
    /// time, which would make the next rows of an old topic late.
    fn drift(&mut self, now: Instant) {
        if !self.advances_when_idle || !self.is_idle() || self.value == BEGINNING {
            self.drifted_at = None;
            return;
        }
        let seen_until = self.partitions.values().filter_map(|partition| partition.looked_at).min().unwrap_or(now);
        let elapsed = seen_until.saturating_duration_since(self.drifted_at.replace(seen_until).unwrap_or(seen_until));
        // A row that comes now, with the clock's time and its usual delay, must not be late.
        let latest = now_micros() - self.delay;
        self.value = self.value.max(latest.min(self.value + elapsed.as_micros() as i64));
    }

    /// Whether it has this partition, and wants it to be read.
    pub fn waits_for(&self, partition: u32) -> bool {
        self.partitions.get(&partition).is_some_and(|partition| !partition.is_paused)
    }

    /// The partitions that are furthest on come last, so that the watermark has reached their time by then.
    fn mark_idle_partitions(&mut self, timeout: Duration, now: Instant) {
        let leading_time = self.partitions.values().map(|partition| partition.latest).max();
        for is_leader in [false, true] {
            let timeout = if is_leader { timeout + LEADER_GRACE } else { timeout };
            for partition in self.partitions.values_mut() {
                if (Some(partition.latest) == leading_time) == is_leader {
                    partition.is_idle |= partition.looked_at.unwrap_or(now) >= partition.active_at + timeout;
                }
            }
            self.advance();
        }
    }

    /// Moves the watermark up to the slowest partition that holds it, and returns that partition's time.
    fn advance(&mut self) -> i64 {
        let holders = self.partitions.values().filter(|partition| partition.holds_watermark());
        let Some(slowest_time) = holders.map(|partition| partition.latest).min() else { return i64::MAX };
        if !self.is_in_snapshot {
            self.value = self.value.max(slowest_time.saturating_sub(self.delay));
        }
        slowest_time
    }

    /// Logs the first such row, the tenth, the hundredth, and so on.
    fn report_row_ahead(&mut self, time: i64) {
        self.rows_ahead += 1;
        if self.max_ahead.is_none() && self.rows_ahead.checked_ilog10() != (self.rows_ahead - 1).checked_ilog10() {
            tracing::warn!(
                "a row of {} has the event time {}, over a day ahead of the clock. It counts, and moves no watermark \
                 ({} so far). If such times are right, set `max-ahead`",
                self.table,
                format_time(time),
                self.rows_ahead
            );
        }
    }

    /// Says what holds the watermark, if that has kept it behind `leading_time` for a while. It is said again only after
    /// some minutes.
    pub(super) fn explain_stall(&mut self, leading_time: i64, now: Instant) -> Option<String> {
        let slowest =
            self.partitions.values().min_by_key(|partition| (!partition.holds_watermark(), partition.latest))?;
        let is_held = !self.is_in_snapshot
            && !slowest.has_backlog
            && leading_time.saturating_sub(self.delay) > self.value
            && slowest.latest < leading_time;
        if !is_held || self.value != self.stall.value {
            self.stall = Stall { value: self.value, report_at: now + STALL_REPORT_DELAY };
        }
        if now < self.stall.report_at {
            return None;
        }
        self.stall.report_at = now + STALL_REPORT_INTERVAL;

        let holder = match slowest.name.as_str() {
            "" => format!("table {}", self.table),
            name => format!("{name} of table {}", self.table),
        };
        let shown = match slowest.latest {
            BEGINNING => "no row yet".to_owned(),
            latest => format!("nothing after {}", format_time(latest)),
        };
        let has_faster_partition = self.partitions.values().any(|partition| partition.latest > slowest.latest);
        let advice = match self.idle_timeout {
            None if has_faster_partition => {
                "Set `idle-timeout` in the table's `watermark` block to go on without a silent partition".to_owned()
            }
            Some(timeout) if has_faster_partition && slowest.holds_watermark() => {
                format!("It is passed over once it has been silent for its `idle-timeout` of {timeout:?}")
            }
            _ if self.advances_when_idle => "It moves on with the clock once every partition is idle".to_owned(),
            _ => "Only a later row of that table moves it, such as a heartbeat row that a transform filters out, \
                  unless the `watermark` block has `advance-when-idle`"
                .to_owned(),
        };
        Some(format!("results are held back: the watermark waits for {holder}, which has shown {shown}. {advice}"))
    }
}

fn format_time(time: i64) -> String {
    let mut text = Vec::new();
    text::timestamp(time.clamp(EVENT_TIMES.start, EVENT_TIMES.end), false, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

#[cfg(test)]
pub(super) mod tests {
    use pipeline_api::{Partition, Place, Selector};

    use super::*;

    /// A table with the partitions `ahead` and `behind`, each of which is idle after a second.
    pub fn watermark(ahead: i64, start: Instant) -> Watermark {
        let place = Place { line: 1, column: 1 };
        let rule = WatermarkRule {
            tables: Selector::default(),
            place,
            column: String::new(),
            column_place: place,
            delay: 0,
            idle_timeout: Some(MICROS_PER_SECOND),
            advances_when_idle: false,
            max_ahead: None,
        };
        let latest = [("ahead".to_owned(), ahead), ("behind".to_owned(), 0)].into();
        Watermark::new(
            &TableId::new(["t"]),
            &rule,
            Some(&StoredWatermark { watermark: 0, latest }),
            Timeline::Live,
            start,
        )
    }

    pub fn partition(name: &str, has_backlog: bool, looked_at: Option<Instant>) -> Partition {
        Partition {
            table: TableId::new(["t"]),
            number: 0,
            name: name.to_owned(),
            has_backlog,
            has_ended: false,
            looked_at,
        }
    }

    pub fn observe(watermark: &mut Watermark, partitions: [Partition; 2], now: Instant) {
        let indexed = [0, 1].map(|index| IndexedPartition { index, partition: &partitions[index as usize] });
        watermark.observe_source(&indexed, false, now);
    }

    #[test]
    fn silence_counts_only_until_the_source_last_looked() {
        let start = Instant::now();
        let mut watermark = watermark(7, start);
        let later = start + Duration::from_secs(3600);
        for (looked_at, now, expected) in [(start, start, 0), (start, later, 0), (later, later, 7)] {
            let ahead = partition("ahead", true, Some(now));
            let behind = partition("behind", false, Some(looked_at));
            observe(&mut watermark, [ahead, behind], now);
            assert_eq!(watermark.value, expected);
        }
    }
}
