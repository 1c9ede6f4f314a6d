//! Pauses that grow, for a condition that is polled.

use std::time::{Duration, Instant};

const MIN_PAUSE: Duration = Duration::from_millis(1);
pub const MAX_PAUSE: Duration = Duration::from_millis(200);
/// A wait that lasts this long gets one warning.
const WARN_AFTER: Duration = Duration::from_secs(2);

pub struct Backoff {
    started: Instant,
    has_warned: bool,
}

impl Backoff {
    pub fn start() -> Self {
        Self { started: Instant::now(), has_warned: false }
    }

    /// Pauses for about as long as the wait has lasted. `warning` says what is being waited for.
    pub async fn pause(&mut self, warning: &str) {
        let waited = self.started.elapsed();
        if waited > WARN_AFTER && !self.has_warned {
            self.has_warned = true;
            tracing::warn!("{warning}");
        }
        tokio::time::sleep(waited.clamp(MIN_PAUSE, MAX_PAUSE)).await;
    }
}
