//! Decides how often each sink commits, and which sink leads.

use std::time::Duration;

use pipeline_api::{CommitMode, Contents, Options, Problem, SinkProperties};
use pipeline_storage::Location;

use super::pipeline::SinkBlock;
use super::settings::Placed;

const LOCAL_INTERVAL: Duration = Duration::from_millis(100);
const BUCKET_INTERVAL: Duration = Duration::from_secs(1);
pub const KEY: &str = "commit.interval";

/// What the `pipeline` block means for each sink's interval.
pub struct Pace {
    common: Option<Placed<Duration>>,
    /// The interval that the state's store can keep up.
    usual: Duration,
}

impl Pace {
    pub fn new(common: Option<Placed<Duration>>, state: Option<&Location>) -> Self {
        let is_local = state.is_none_or(|state| state.local().is_some());
        Self { common, usual: if is_local { LOCAL_INTERVAL } else { BUCKET_INTERVAL } }
    }

    /// Reads a sink's interval, and reports one that the sink cannot wait for.
    pub fn read_interval(&self, options: &mut Options, sink: SinkProperties, is_alone: bool) -> Duration {
        if sink.contents == Contents::Nothing && !is_alone && options.has(KEY) {
            options.report(
                KEY,
                Problem::note("`commit.interval` has no effect here: this sink goes with the fastest other"),
            );
        }
        let longest = sink.longest_wait().unwrap_or(Duration::MAX);
        let (key, interval, place) = match (options.duration(KEY), &self.common) {
            (Some(own), _) => (KEY, own, options.place(KEY)),
            (None, Some(common)) => ("checkpoint.interval", common.value, common.place),
            (None, None) => return self.usual.max(sink.preferred_interval.unwrap_or_default()).min(longest),
        };
        if interval > longest {
            let timeout = 3 * interval.as_millis();
            let problem = Problem::error(format!("`{key}` is over a third of the transaction timeout"))
                .at(place)
                .fix(format!("shorten it, or set `properties.transaction.timeout.ms: {timeout}` on the sink"));
            options.push(problem);
        }
        interval
    }

    /// Lets the sink with the shortest interval lead and the others follow, and returns that interval. A sink in which
    /// nothing lasts has no commit to wait for, so it goes with the leader.
    pub fn choose_leader(&self, sinks: &mut [SinkBlock]) -> Duration {
        let is_lasting = |sink: &SinkBlock| sink.config.properties().contents != Contents::Nothing;
        let rank = |sink: &SinkBlock| match sink.config.properties().commit_mode {
            // Its limit may split a transaction, which a follower need not show and a leader must.
            CommitMode::Deciding { longest_wait: Some(_) } => 0,
            CommitMode::Deciding { longest_wait: None } => 1,
            CommitMode::AtLeastOnce => 2,
            CommitMode::PerTable => 3,
        };
        let leader = sinks.iter().min_by_key(|sink| (!is_lasting(sink), sink.interval, rank(sink)));
        let Some((leader, interval)) = leader.map(|sink| (sink.key.clone(), sink.interval)) else { return self.usual };
        for sink in sinks {
            sink.is_follower = is_lasting(sink) && sink.key != leader;
        }
        interval
    }
}
