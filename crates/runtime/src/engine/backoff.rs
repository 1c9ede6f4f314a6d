//! How long to wait before the next try, after errors that may pass.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);

pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST)
    }
}

impl Backoff {
    /// Each wait is twice the one before, up to a limit.
    pub fn next(&mut self) -> Duration {
        let wait = self.0;
        self.0 = LONGEST.min(2 * wait);
        wait
    }
}
