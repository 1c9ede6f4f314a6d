//! Where tumbling, hopping and cumulating windows lie, and the panes that they share.

use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_expressions::Zone;

use super::length::{from_even_months, to_even_months};
use super::span::{Span, WindowRange};

/// The lengths that a file gives, in microseconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GridShape {
    pub size: i64,
    /// The length from one window's end to the next.
    pub step: i64,
    /// The windows grow from one start, rather than slide.
    pub cumulates: bool,
    /// How much later the windows start than at multiples of their step.
    pub offset: i64,
    /// The lengths are on the scale of [`to_even_months`].
    pub counts_months: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Grid {
    size: i64,
    step: i64,
    cumulates: bool,
    offset: i64,
    counts_months: bool,
    pane_length: i64,
    /// The zone on whose clock the lengths are measured.
    calendar: Option<Zone>,
}

fn floor(time: i64, length: i64) -> i64 {
    time - time.rem_euclid(length)
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Grid {
    /// The zone counts only for windows of whole days.
    pub fn new(GridShape { size, step, cumulates, offset, counts_months }: GridShape, zone: Option<Zone>) -> Self {
        let is_in_days = size % MICROS_PER_DAY == 0 && (cumulates || step % MICROS_PER_DAY == 0);
        let pane_length = greatest_common_divisor(size, step);
        Self { size, step, cumulates, offset, counts_months, pane_length, calendar: zone.filter(|_| is_in_days) }
    }

    pub fn has_calendar(&self) -> bool {
        self.calendar.is_some()
    }

    pub fn cumulates(&self) -> bool {
        self.cumulates
    }

    /// The size, unless a calendar makes it vary.
    pub fn fixed_size(&self) -> Option<i64> {
        (!self.has_calendar() && !self.counts_months).then_some(self.size)
    }

    /// Whether each window is one pane.
    pub fn is_tumbling(&self) -> bool {
        self.size == self.step
    }

    /// The time on the scale on which the windows lie at multiples of their step.
    fn local_time(&self, instant: i64) -> i64 {
        let time = self.calendar.map_or(instant, |zone| zone.local_time_at(instant)) - self.offset;
        if self.counts_months { to_even_months(time) } else { time }
    }

    fn instant(&self, local_time: i64) -> i64 {
        let time = if self.counts_months { from_even_months(local_time) } else { local_time } + self.offset;
        self.calendar.map_or(time, |zone| zone.instant_of(time))
    }

    /// The span of this length around `time`.
    #[inline]
    fn around(&self, time: i64, length: i64) -> Span {
        let start = floor(self.local_time(time), length);
        let span = Span { start: self.instant(start), end: self.instant(start + length) };
        // Where clocks go back over midnight, the hour that comes twice belongs to the new day.
        if time < span.end { span } else { Span { start: span.end, end: self.instant(start + 2 * length) } }
    }

    #[inline]
    pub fn pane(&self, time: i64) -> Span {
        if self.calendar.is_none() || self.pane_length % MICROS_PER_DAY == 0 {
            return self.around(time, self.pane_length);
        }
        // Steps within a day are counted from its start, however long it is.
        let whole = self.around(time, self.size);
        let start = whole.start + floor(time - whole.start, self.step);
        Span { start, end: whole.end.min(start + self.step) }
    }

    /// The first window that ends after `time`. That time is in it.
    pub fn window_after(&self, time: i64) -> Span {
        let pane = self.pane(time);
        if self.is_tumbling() {
            pane
        } else if self.cumulates {
            Span { start: self.around(time, self.size).start, end: pane.end }
        } else {
            let start = floor(self.local_time(pane.start) - self.size, self.step) + self.step;
            Span { start: self.instant(start), end: self.instant(start + self.size) }
        }
    }

    /// The end of the last window that holds this pane.
    #[inline]
    pub fn last_window_end(&self, pane: Span) -> i64 {
        if self.is_tumbling() {
            pane.end
        } else if self.cumulates {
            self.around(pane.start, self.size).end
        } else {
            self.instant(floor(self.local_time(pane.start), self.step) + self.size)
        }
    }

    /// The windows that end from `from` on and before `until`, if there is one.
    pub fn ending_between(&self, from: i64, until: i64) -> Option<WindowRange> {
        let first = (from < until).then(|| self.window_after(from - 1))?;
        (first.end < until).then_some(WindowRange { first, until })
    }

    pub fn each_of(self, windows: WindowRange) -> impl Iterator<Item = Span> {
        let next = move |window: &Span| self.ending_between(window.end + 1, windows.until).map(|rest| rest.first);
        std::iter::successors(Some(windows.first), next)
    }

    /// About how many windows a range has. A calendar can make it one more or less.
    pub fn count(&self, windows: WindowRange) -> i64 {
        (windows.until - windows.first.end) / self.step + 1
    }

    /// The windows that hold this pane and end after `after`, in order.
    pub fn windows(self, pane: Span, after: i64) -> impl Iterator<Item = Span> {
        let last_window_end = self.last_window_end(pane);
        let next = move |after: i64| (after < last_window_end).then(|| self.window_after(after));
        std::iter::successors(next(after.max(pane.start)), move |window| next(window.end))
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::calendar::parse_timestamp;

    use super::*;

    const HOUR: i64 = MICROS_PER_DAY / 24;

    fn grid(size: i64, step: i64, cumulates: bool, zone: Option<Zone>) -> Grid {
        Grid::new(GridShape { size, step, cumulates, offset: 0, counts_months: false }, zone)
    }

    fn windows(grid: Grid, time: i64) -> Vec<(i64, i64)> {
        grid.windows(grid.pane(time), i64::MIN).map(|window| (window.start, window.end)).collect()
    }

    #[test]
    fn a_time_lies_in_each_of_its_windows() {
        assert_eq!(windows(grid(10, 10, false, None), -1), [(-10, 0)]);
        assert_eq!(windows(grid(10, 4, false, None), 9), [(0, 10), (4, 14), (8, 18)]);
        assert_eq!(windows(grid(10, 4, false, None), 10), [(4, 14), (8, 18)]);
        assert_eq!(windows(grid(12, 4, true, None), 17), [(12, 20), (12, 24)]);
    }

    #[test]
    fn days_follow_the_zones_calendar() {
        let zone = Zone::parse("Europe/Rome");
        let at = |text: &str| parse_timestamp(text.as_bytes()).unwrap().0;
        let daily = grid(24 * HOUR, 24 * HOUR, false, zone);
        assert_eq!(windows(daily, at("2026-03-29 12:00")), [(at("2026-03-28 23:00"), at("2026-03-29 22:00"))]);
        assert_eq!(windows(daily, at("2026-10-25 22:30")), [(at("2026-10-24 22:00"), at("2026-10-25 23:00"))]);
        assert_eq!(windows(grid(24 * HOUR, HOUR, true, zone), at("2026-10-24 22:00")).len(), 25);
    }

    #[test]
    fn panes_leave_no_gap_where_clocks_change_at_midnight() {
        for zone in ["America/Sao_Paulo", "America/Havana", "America/St_Johns", "Pacific/Apia"] {
            for grid in [(1, 24, false), (3, 24, false), (1, 6, true)]
                .map(|(days, step, cumulates)| grid(days * 24 * HOUR, step * HOUR, cumulates, Zone::parse(zone)))
            {
                for time in (350_000 * HOUR..370_000 * HOUR).step_by(HOUR as usize * 5 / 2) {
                    let pane = grid.pane(time);
                    assert!(
                        (pane.start..pane.end).contains(&time) && grid.pane(pane.end).start == pane.end,
                        "{zone} {time}"
                    );
                    assert!(
                        windows(grid, time).iter().all(|(start, end)| (*start..*end).contains(&time)),
                        "{zone} {time}"
                    );
                }
            }
        }
    }
}
