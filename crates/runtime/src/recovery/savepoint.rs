//! Opens the savepoint that a run is to start from, and checks it against the file.

use pipeline_api::{Code, Error, Result, Shard, TableId};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::History;
use pipeline_storage::Location;
use uuid::Uuid;

use crate::checkpoint::{self, Checkpoint, Request, Savepoint, ShardCount, Store};

/// What `run --from-savepoint` asks for.
pub struct Restore {
    pub location: Location,
    /// The source and the sinks are to go back to the savepoint.
    pub rewinds: bool,
    /// The state of a window or a join that the file lacks may be dropped.
    pub may_drop_state: bool,
    /// Reads the file again, for another shard or for none.
    pub reload: Box<dyn Fn(Option<Shard>) -> Result<Pipeline> + Send + Sync>,
}

pub enum Opened {
    /// The savepoint is of this very shard, or of this pipeline that is not split.
    Own(Part),
    /// The savepoint is of another number of shards.
    Others(Vec<FormerShard>),
}

/// One shard's part of a savepoint, or the whole of one that is not split.
pub struct Part {
    pub savepoint: Savepoint,
    pub location: Location,
}

/// One of the instances that a savepoint was taken of.
pub struct FormerShard {
    pub pipeline: Pipeline,
    pub part: Part,
}

impl Restore {
    /// Opening needs no state, so a wrong path costs no running instance its place.
    pub(crate) fn open(&self, pipeline: &Pipeline) -> Result<Opened> {
        let saved_count = ShardCount::read(&self.location)?;
        if pipeline.shard().map(|shard| shard.count) == saved_count.map(|saved| saved.count) {
            return self.open_part(pipeline, pipeline.shard()).map(Opened::Own);
        }
        if pipeline.shard().is_none() {
            return Err(Error::new(Code::InvalidRequest, format!("savepoint {} is of shards", self.location))
                .with_fix("add `--shard`; one instance for everything is `--shard 0/1`"));
        }
        if self.rewinds {
            let message = format!("savepoint {} is of another number of shards", self.location);
            return Err(Error::new(Code::InvalidRequest, message).with_fix("rewind with that number first"));
        }

        let mut formers = Vec::new();
        for shard in ShardCount::members(saved_count) {
            let part = self.open_part(pipeline, shard)?;
            formers.push(FormerShard { pipeline: (self.reload)(shard)?, part });
        }
        Ok(Opened::Others(formers))
    }

    fn open_part(&self, pipeline: &Pipeline, shard: Option<Shard>) -> Result<Part> {
        let (savepoint, location) = checkpoint::open_savepoint(&self.location, shard)?;
        let name = &savepoint.newest().pipeline;
        if *name != pipeline.name {
            return Err(Error::new(Code::StateMismatch, format!("savepoint {location} is of pipeline {name}"))
                .with_fix(format!("set `pipeline.name: {name}`")));
        }
        Ok(Part { savepoint, location })
    }

    /// Fails unless the state's newest checkpoint has the `lineage` of a state that comes from the savepoint.
    pub(super) fn check_lineage(&self, store: &Store, newest: &Checkpoint, lineage: Uuid) -> Result<()> {
        if newest.lineage == lineage {
            return Ok(());
        }
        let message =
            format!("the state in {} is of another first start than savepoint {}", store.state, self.location);
        Err(Error::new(Code::StateMismatch, message).with_fix("move that state away, or choose another `state.dir`"))
    }

    /// The request that drops the state which no window or join of the file owns. It fails unless that is allowed.
    pub(super) fn orphans(&self, pipeline: &Pipeline, checkpoint: &Checkpoint) -> Result<Option<Request>> {
        let names = History::restore(&checkpoint.plan).fingerprints().states.into_keys();
        let is_orphan = |name: &TableId| pipeline.operators.iter().all(|operator| operator.name != *name);
        let orphans: Vec<TableId> = names.filter(is_orphan).collect();
        if orphans.is_empty() {
            return Ok(None);
        }
        if self.may_drop_state {
            return Ok(Some(Request { tables: orphans.into_iter().collect(), ..Request::default() }));
        }

        let names: Vec<String> = orphans.iter().map(TableId::to_string).collect();
        let message = format!(
            "savepoint {} holds the state of {}, and the file has no window or join of that name",
            self.location,
            names.join(", ")
        );
        Err(Error::new(Code::StateMismatch, message)
            .with_fix("put it back, or drop that state with `--allow-non-restored-state`"))
    }
}
