//! When the next checkpoint is due.

use std::time::Duration;

use pipeline_api::Step;
use tokio::time::Instant;

/// While far behind, a commit's pause costs more than its freshness is worth.
const BEHIND_INTERVAL: Duration = Duration::from_secs(1);
/// A snapshot spends about one part in this many on commits that are slow, such as those of a file for each partition.
const SNAPSHOT_SHARE: u32 = 10;
const LONGEST_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(120);
/// The time between two checkpoints that only move the position.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_IDLE_INTERVAL: Duration = Duration::from_secs(5);

pub fn is_behind(step: &Step) -> bool {
    step.copying || step.lag > BEHIND_INTERVAL
}

pub struct Cadence {
    interval: Duration,
    longest_wait: Option<Duration>,
    last_checkpoint: Instant,
    last_offset: u64,
    next_idle: Instant,
    /// When the first event since the last checkpoint was written.
    written_since: Option<Instant>,
    /// When a step last ended between two transactions, and how long after the one before it.
    last_boundary: Instant,
    stride: Duration,
    /// A sink can do nothing for one of its tables before the next checkpoint.
    pub is_awaited: bool,
    /// How long the sink took to prepare the last one.
    pub last_cost: Duration,
}

impl Cadence {
    pub fn new(interval: Duration, longest_wait: Option<Duration>, now: Instant) -> Self {
        Self {
            interval,
            longest_wait,
            last_checkpoint: now,
            last_offset: 0,
            next_idle: now + FIRST_IDLE_INTERVAL,
            written_since: None,
            last_boundary: now,
            stride: Duration::ZERO,
            is_awaited: false,
            last_cost: Duration::ZERO,
        }
    }

    pub fn written(&mut self, now: Instant) {
        self.written_since.get_or_insert(now);
    }

    pub fn stepped(&mut self, step: &Step, now: Instant) {
        if !step.inside_transaction {
            self.stride = now - std::mem::replace(&mut self.last_boundary, now);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.written_since.is_none()
    }

    /// When the next checkpoint is due, or `None` if nothing calls for one yet.
    pub fn due(&self, step: &Step) -> Option<Instant> {
        let Some(written_since) = self.written_since else {
            return (step.offset > self.last_offset && !step.inside_transaction).then_some(self.next_idle);
        };
        let overdue = self.longest_wait.map(|wait| written_since + wait);
        if step.inside_transaction {
            return overdue;
        }
        let interval = match (self.is_awaited, is_behind(step)) {
            (true, _) => self.interval.min(BEHIND_INTERVAL),
            (false, true) if step.copying && self.last_cost > BEHIND_INTERVAL => {
                self.interval.max(LONGEST_SNAPSHOT_INTERVAL.min(SNAPSHOT_SHARE * self.last_cost))
            }
            // The next chance would come a stride later.
            (false, true) => self.interval.max(BEHIND_INTERVAL - self.stride.min(BEHIND_INTERVAL / 2)),
            (false, false) => self.interval,
        };
        let regular = self.last_checkpoint + interval;
        Some(overdue.map_or(regular, |overdue| overdue.min(regular)))
    }

    pub fn taken(&mut self, step: &Step, now: Instant) {
        if self.written_since.take().is_none() {
            self.next_idle = now + IDLE_INTERVAL;
        } else {
            self.next_idle = self.next_idle.max(now + FIRST_IDLE_INTERVAL);
        }
        self.last_checkpoint = now;
        self.last_offset = step.offset;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_millis(100);

    #[test]
    fn a_transaction_is_split_only_when_a_sink_cannot_wait() {
        let start = Instant::now();
        let inside = Step { inside_transaction: true, ..Step::default() };
        for wait in [None, Some(Duration::from_secs(20))] {
            let mut cadence = Cadence::new(INTERVAL, wait, start);
            cadence.written(start);
            assert_eq!(cadence.due(&inside), wait.map(|wait| start + wait));
            assert_eq!(cadence.due(&Step::default()), Some(start + INTERVAL));
            assert_eq!(cadence.due(&Step { copying: true, ..Step::default() }), Some(start + BEHIND_INTERVAL));
        }
    }

    #[test]
    fn a_snapshot_commits_less_often_after_a_slow_commit() {
        let start = Instant::now();
        let mut cadence = Cadence::new(INTERVAL, None, start);
        cadence.written(start);
        cadence.last_cost = Duration::from_secs(3);
        assert_eq!(cadence.due(&Step { copying: true, ..Step::default() }), Some(start + Duration::from_secs(30)));
        assert_eq!(cadence.due(&Step::default()), Some(start + INTERVAL));
    }

    #[test]
    fn long_steps_commit_before_the_second_is_up() {
        let start = Instant::now();
        let copying = Step { copying: true, ..Step::default() };
        let mut cadence = Cadence::new(INTERVAL, None, start);
        cadence.written(start);
        cadence.stepped(&Step { inside_transaction: true, ..copying }, start + INTERVAL);
        cadence.stepped(&copying, start + 3 * INTERVAL);
        assert_eq!(cadence.due(&copying), Some(start + 7 * INTERVAL));
    }

    #[test]
    fn a_position_alone_is_checkpointed_once_a_minute_at_most() {
        let start = Instant::now();
        let at = |offset| Step { offset, ..Step::default() };
        let mut cadence = Cadence::new(INTERVAL, None, start);
        assert_eq!(cadence.due(&at(1)), Some(start + FIRST_IDLE_INTERVAL));
        cadence.taken(&at(1), start);
        assert_eq!(cadence.due(&at(1)), None);
        assert_eq!(cadence.due(&at(2)), Some(start + IDLE_INTERVAL));
    }
}
