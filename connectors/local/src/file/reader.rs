//! The open `file` source.
//!
//! **Invariant.** Between two steps, each file's position is just after the last line that was emitted or rejected.
//!
//! **Crashes.** Where files are the only source, no state outlasts the run, and the next one starts over. Within a run,
//! or beside another kind of source, a recovery continues from the checkpoint's positions if the files are unchanged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{Output, Result, Source, SourceState, Step, TableId, TableSchema, TypedState};

use super::lines::{LineReader, Position};

/// A step reads at most this many lines of each file. The files thus advance together, and a join of them holds little.
const LINES_PER_STEP: usize = 8192;

/// The position has an entry under each table's id.
pub type State = TypedState<BTreeMap<String, Position>, ()>;

pub struct FileSource {
    files: Vec<LineReader>,
    /// The latest [`pipeline_api::Change::sequence`], which counts the lines of all files.
    sequence: u64,
}

impl FileSource {
    pub fn new(files: Vec<LineReader>) -> Self {
        Self { files, sequence: 0 }
    }
}

#[async_trait]
impl Source for FileSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.files.iter().map(|file| file.schema.clone()).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, _deadline: Instant) -> Result<Step> {
        for file in self.files.iter_mut().filter(|file| !file.position.has_ended) {
            file.emit(LINES_PER_STEP, &mut self.sequence, output).await?;
        }

        let finished = self.files.iter().all(|file| file.position.has_ended);
        let offset = self.files.iter().map(|file| file.position.bytes).sum();
        Ok(Step { offset, copying: !finished, caught_up: finished, finished, ..Step::default() })
    }

    fn unloaded_tables(&self) -> BTreeSet<TableId> {
        self.files.iter().filter(|file| !file.position.has_ended).map(|file| file.schema.id.clone()).collect()
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let position = self.files.iter().map(|file| (file.schema.id.to_string(), file.position)).collect();
        State { position, details: () }.store()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
