//! What has been read of one stream, beside the shards that it has.
//!
//! **Invariant.** A shard is read only once its parents have ended, so each partition key's records keep their order. A
//! shard counts as ended only together with its children being known.
//!
//! **Crashes.** The checkpoint has every known shard. One that expires before it has ended is therefore missed by the
//! next listing, and stops the run.

use std::collections::BTreeMap;

use pipeline_api::{Code, Error, Result, now_micros};

use crate::api::{Shard, Start, StreamSummary};
use crate::client::Client;
use crate::config::{KinesisConfig, Startup};
use crate::state::{ShardState, State, StreamState};

pub const MILLIS_PER_HOUR: i64 = 3_600_000;
const SKIP_GAPS: &str = "`pipeline resnapshot FILE --skip-log` lets the next run go on from the oldest record";

pub struct Stream {
    pub name: String,
    pub state: StreamState,
    /// The sequence number of each shard's last emitted record.
    pub sequences: BTreeMap<String, String>,
    /// The shards as Kinesis has last listed them.
    pub shards: BTreeMap<String, Shard>,
}

pub fn now_millis() -> i64 {
    now_micros() / 1000
}

/// The file may have given the stream by its name before and by its ARN now, or the other way round.
fn name_in_state(name: &str, summary: &StreamSummary, saved: &State) -> String {
    let is_known = saved.details.streams.contains_key(name) || saved.details.replayed.contains(name);
    let same = saved.details.streams.iter().find(|(_, stored)| !is_known && is_same(stored, summary));
    same.map_or(name, |(other, _)| other).to_owned()
}

impl Stream {
    /// Continues from `saved`, and fails if records that it has yet to read may be gone.
    pub async fn open(client: &Client, config: &KinesisConfig, name: &str, saved: &mut State) -> Result<Self> {
        let summary = client.describe(name).await?;
        let skips_gaps = saved.details.skips_gaps;
        let stored_name = &name_in_state(name, &summary, saved);
        let stored = saved.details.streams.get(stored_name);
        let mut stream = match stored.filter(|stored| !skips_gaps || is_same(stored, &summary)) {
            Some(stored) => Self {
                name: name.to_owned(),
                state: stored.clone(),
                sequences: saved.position.get(stored_name).cloned().unwrap_or_default(),
                shards: BTreeMap::new(),
            },
            None => {
                let is_read_again = stored.is_some() || saved.details.replayed.contains(name);
                Self::first_start(config, name, &summary, is_read_again)
            }
        };
        stream.check_identity(&summary)?;
        if let Some(origin) = saved.details.origins.get(stored_name).cloned() {
            saved.details.origins.insert(name.to_owned(), origin);
        }

        let listed = client.shards(name).await?;
        if skips_gaps {
            stream.skip_gaps(&listed);
        }
        stream.take_listing(listed)?;
        // Raising the retention brings no record back, so the shorter one counts for the time without a run.
        stream.state.retention_hours = stream.state.retention_hours.min(summary.retention_hours);
        for shard in stream.shards.keys().filter(|shard| stream.is_readable(shard)) {
            stream.retention_check(shard).run(client).await?;
        }
        stream.state.retention_hours = summary.retention_hours;
        Ok(stream)
    }

    fn first_start(config: &KinesisConfig, name: &str, summary: &StreamSummary, is_read_again: bool) -> Self {
        let start = match config.startup {
            Startup::Timestamp(millis) => Some(millis),
            // An iterator of the type LATEST would lie elsewhere after a crash.
            Startup::Latest if !is_read_again => Some(now_millis()),
            Startup::Latest | Startup::Earliest => None,
        };
        let state = StreamState {
            arn: summary.arn.clone(),
            created: summary.created,
            retention_hours: summary.retention_hours,
            start,
            readers: config.readers(name),
            shards: BTreeMap::new(),
        };
        Self { name: name.to_owned(), state, sequences: BTreeMap::new(), shards: BTreeMap::new() }
    }

    fn check_identity(&self, summary: &StreamSummary) -> Result<()> {
        if is_same(&self.state, summary) {
            return Ok(());
        }
        let message = format!("stream {} has been made again, or is another account's or region's", self.name);
        Err(Error::new(Code::SourceReplaced, message)
            .with_fix(format!("point the file at the right one; or {SKIP_GAPS}")))
    }

    fn skip_gaps(&mut self, listed: &[Shard]) {
        self.state.shards.retain(|id, _| listed.iter().any(|shard| shard.id == *id));
        for shard in self.state.shards.values_mut() {
            shard.read_until = now_millis();
            shard.is_new = true;
        }
    }

    /// Asks for the stream's shards and its retention again.
    pub async fn refresh(&mut self, client: &Client) -> Result<()> {
        let summary = client.describe(&self.name).await?;
        self.check_identity(&summary)?;
        self.state.retention_hours = summary.retention_hours;
        self.take_listing(client.shards(&self.name).await?)
    }

    fn take_listing(&mut self, listed: Vec<Shard>) -> Result<()> {
        self.shards = listed.into_iter().map(|shard| (shard.id.clone(), shard)).collect();
        if let Some((id, _)) =
            self.state.shards.iter().find(|(id, shard)| !shard.has_ended && !self.shards.contains_key(*id))
        {
            return Err(records_lost(&self.name, id, "it has expired before it was read to its end"));
        }
        self.state.shards.retain(|id, _| self.shards.contains_key(id));
        self.sequences.retain(|id, _| self.shards.contains_key(id));
        for id in self.shards.keys() {
            let new = ShardState { read_until: now_millis(), is_new: true, has_ended: false };
            self.state.shards.entry(id.clone()).or_insert(new);
        }
        Ok(())
    }

    /// A shard that has expired has ended too.
    pub fn has_ended(&self, shard: &str) -> bool {
        self.state.shards.get(shard).is_none_or(|shard| shard.has_ended)
    }

    fn waits_for_parents(&self, shard: &str) -> bool {
        self.shards.get(shard).is_some_and(|shard| shard.parents().any(|parent| !self.has_ended(parent)))
    }

    pub fn is_readable(&self, shard: &str) -> bool {
        !self.has_ended(shard) && !self.waits_for_parents(shard)
    }

    fn children<'a>(&'a self, parent: &'a str) -> impl Iterator<Item = &'a Shard> {
        self.shards.values().filter(move |shard| shard.parents().any(|own| own == parent))
    }

    /// A listing may show one child of a split before the other.
    fn is_covered_by_children(&self, parent: &str) -> bool {
        let is_covered = |key: &u128| self.children(parent).any(|child| child.hash_keys().contains(key));
        self.shards
            .get(parent)
            .map(Shard::hash_keys)
            .is_some_and(|keys| is_covered(keys.start()) && is_covered(keys.end()))
    }

    /// Asks for a page that is likely to be empty, since nothing else shows whether the login may read records.
    pub async fn check_access(&self, client: &Client) -> Result<()> {
        let Some(shard) = self.shards.keys().find(|shard| self.is_readable(shard)) else { return Ok(()) };
        match client.first_page(&self.name, shard, &Start::Latest, 1).await {
            Err(error) if !error.is_transient() => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether event time must wait for it. One that has ended stands in for a child that waits for its other parent.
    pub fn holds_watermark(&self, shard: &str) -> bool {
        if self.has_ended(shard) {
            self.children(shard).any(|child| self.waits_for_parents(&child.id))
        } else {
            !self.waits_for_parents(shard)
        }
    }

    /// Notes that a shard's last record has been emitted.
    pub async fn end(&mut self, client: &Client, shard: &str) -> Result<()> {
        if !self.is_covered_by_children(shard) {
            self.refresh(client).await?;
        }
        let children: Vec<String> = self.children(shard).map(|child| child.id.clone()).collect();
        if !self.is_covered_by_children(shard) {
            let message = format!("{shard} of stream {} has ended, and its children are not listed yet", self.name);
            return Err(Error::new(Code::Busy, message));
        }
        tracing::info!("{shard} of stream {} has ended, and {} will follow", self.name, children.join(" and "));

        let Some(parent) = self.state.shards.get_mut(shard) else { return Ok(()) };
        parent.has_ended = true;
        if parent.is_new {
            return Ok(());
        }
        let read_until = parent.read_until;
        // A child's records all arrive after its parents'. Any of them that expires from now on is lost.
        for (_, child) in self.state.shards.iter_mut().filter(|(id, _)| children.contains(id)) {
            child.read_until = if child.is_new { read_until } else { child.read_until.max(read_until) };
            child.is_new = false;
        }
        Ok(())
    }

    pub fn start_of(&self, shard: &str) -> Start {
        match (self.sequences.get(shard), self.state.start) {
            (Some(sequence), _) => Start::AfterSequence(sequence.clone()),
            (None, Some(millis)) => Start::At(millis),
            (None, None) => Start::Oldest,
        }
    }

    pub fn retention_check(&self, shard: &str) -> RetentionCheck {
        // A parent is listed until the retention has passed since it was closed, and its children's records are younger.
        let has_listed_parent = |listed: &Shard| listed.parents().any(|parent| self.shards.contains_key(parent));
        let is_whole = !self.sequences.contains_key(shard) && self.shards.get(shard).is_some_and(has_listed_parent);
        RetentionCheck {
            stream: self.name.clone(),
            shard: shard.to_owned(),
            sequence: self.sequences.get(shard).cloned(),
            read_until: self.state.shards.get(shard).filter(|_| !is_whole).map_or(i64::MAX, |shard| shard.read_until),
            retention: i64::from(self.state.retention_hours) * MILLIS_PER_HOUR,
        }
    }
}

fn is_same(stored: &StreamState, summary: &StreamSummary) -> bool {
    stored.arn == summary.arn && stored.created == summary.created
}

/// Kinesis moves a reader whose records have expired to the oldest one, and says nothing.
pub struct RetentionCheck {
    stream: String,
    shard: String,
    sequence: Option<String>,
    read_until: i64,
    /// In milliseconds.
    retention: i64,
}

impl RetentionCheck {
    /// Fails unless the shard still has every record that is not yet read.
    pub async fn run(&self, client: &Client) -> Result<()> {
        let now = now_millis();
        if self.read_until >= now - self.retention {
            return Ok(());
        }

        // Records may outlast the retention for a while, so the oldest one decides.
        let page = client.first_page(&self.stream, &self.shard, &Start::Oldest, 1).await?;
        let reaches_back = match (page.records.first(), &self.sequence) {
            // Sequence numbers are decimal, and too long for an integer.
            (Some(oldest), Some(last))
                if (oldest.sequence_number.len(), &oldest.sequence_number) <= (last.len(), last) =>
            {
                true
            }
            (Some(oldest), _) => oldest.arrived < self.read_until,
            (None, _) => now - page.millis_behind_latest < self.read_until,
        };
        if reaches_back {
            return Ok(());
        }
        let hours = self.retention / MILLIS_PER_HOUR;
        Err(records_lost(
            &self.stream,
            &self.shard,
            &format!("its reader is over the retention of {hours} hours behind"),
        ))
    }
}

fn records_lost(stream: &str, shard: &str, cause: &str) -> Error {
    Error::new(Code::LogLost, format!("records of stream {stream}, {shard} may be lost to retention: {cause}"))
        .with_fix(SKIP_GAPS)
}
