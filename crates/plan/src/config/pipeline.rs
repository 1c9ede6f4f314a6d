//! A pipeline file that has been read.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::{
    MemoryBudget, Place, Problem, Selector, Severity, Shard, ShardAssignment, SinkConfig, SourceConfig, TableId,
    Warning,
};
use pipeline_expressions::Zone;
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::transform::{BranchRule, TransformRule};
use pipeline_operators::watermark::WatermarkRule;
use pipeline_sources::Sources;
use pipeline_storage::{Location, S3Settings};

use super::connectors::Connectors;
use super::policy::Policy;
use super::route::Route;

pub struct Pipeline {
    /// The connectors that the file was read with, for reading other files in the same way.
    pub connectors: &'static Connectors,
    pub name: String,
    /// Where the checkpoints are stored.
    pub state: Location,
    /// The file's folder, if both the name and the state follow from the file's own name.
    pub unnamed_in: Option<PathBuf>,
    /// How to reach a bucket, for the state and for savepoints.
    pub s3: S3Settings,
    pub listen: Option<SocketAddr>,
    /// How long there may be work and no progress before the run counts as unhealthy.
    pub stall_timeout: Duration,
    /// The interval of the sink that leads.
    pub checkpoint_interval: Duration,
    pub parallelism: usize,
    pub budget: MemoryBudget,
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    /// The run ends once it has caught up, as if the source had ended.
    pub is_batch: bool,
    /// An error of one table pauses that table, and does not stop the run.
    pub pauses_tables: bool,
    /// The most bytes that the changes of paused tables may take in the state.
    pub most_spooled_bytes: u64,
    /// The source waits while a follower's queue has this many bytes.
    pub most_queued_bytes: u64,
    /// The warnings that the file says it knows of.
    pub acknowledged: Vec<Warning>,
    /// These tell what holds for one table.
    pub sources: Sources,
    /// All of them as one source, with one position.
    pub source: Arc<dyn SourceConfig>,
    /// The transforms that have no name.
    pub transforms: Vec<TransformRule>,
    /// The transforms that have one.
    pub branches: Vec<BranchRule>,
    pub watermarks: Vec<WatermarkRule>,
    /// The windows come first, and then the joins.
    pub operators: Vec<OperatorBlock>,
    pub routes: Vec<Route>,
    /// A table follows only the first route that matches it, and not all of them.
    pub takes_first_route: bool,
    pub dead_letters: Option<DeadLetterTable>,
    pub sinks: Vec<SinkBlock>,
    /// No block has been left out because of an error, or because of a `${...}` with no value.
    pub is_complete: bool,
    /// If this is set, then `state`, `source` and `sinks` are those of one shard.
    pub sharding: Option<Sharding>,
}

/// One `sink` block of the file.
pub struct SinkBlock {
    /// The sink's type, with a number from the second sink of that type on. Checkpoints store its state under this key.
    pub key: String,
    pub place: Place,
    /// The tables that the sink takes, by their ids after the routes.
    pub tables: Option<Selector>,
    pub policy: Policy,
    /// The time between two of its commits.
    pub interval: Duration,
    /// It takes its events from a queue in the state, and commits them at its own pace.
    pub is_follower: bool,
    pub config: Box<dyn SinkConfig>,
}

/// The table that takes the rows which cannot be read, computed or written.
#[derive(Debug, Clone)]
pub struct DeadLetterTable {
    pub id: TableId,
    pub place: Place,
}

/// Which part of a pipeline this instance runs.
pub struct Sharding {
    pub assignment: ShardAssignment,
    /// The file's `state.dir`, which holds every shard's state.
    pub root: Location,
    /// Every shard reads some partitions of every table. Otherwise each table belongs to one shard.
    pub is_by_partition: bool,
}

impl Pipeline {
    /// Whether commands succeed although a table is held back.
    pub fn accepts_held_back_tables(&self) -> bool {
        self.acknowledged.contains(&Warning::NotCaptured)
    }

    /// Turns each warning that the file must acknowledge, and does not, into an error.
    pub fn require_acknowledgements(&self, problems: &mut [Problem]) {
        for problem in problems {
            if problem.must_be_acknowledged && problem.id.is_some_and(|id| !self.acknowledged.contains(&id)) {
                problem.severity = Severity::Error;
            }
        }
    }

    pub fn shard(&self) -> Option<Shard> {
        self.sharding.as_ref().map(|sharding| sharding.assignment.shard)
    }

    /// The file's `state.dir`. A shard's own state is in a folder within it.
    pub fn state_root(&self) -> &Location {
        self.sharding.as_ref().map_or(&self.state, |sharding| &sharding.root)
    }

    /// Whether this instance has only some of the tables that the file names.
    pub fn is_sharded_by_table(&self) -> bool {
        self.sharding.as_ref().is_some_and(|sharding| !sharding.is_by_partition)
    }

    /// How long written events may wait for their checkpoint, if a sink sets a limit.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.sinks.iter().filter_map(|sink| sink.config.properties().longest_wait()).min()
    }

    /// How many of the routes that match a table apply to it.
    pub(crate) fn route_limit(&self) -> usize {
        if self.takes_first_route { 1 } else { usize::MAX }
    }

    /// The ids that the routes give a table. There are none if no route applies to it.
    pub fn routed_ids(&self, id: &TableId) -> impl Iterator<Item = TableId> {
        self.routes.iter().filter_map(move |route| route.apply(id)?.ok()).take(self.route_limit())
    }
}
