//! Commits one checkpoint to all the tables that it changes, several at a time.

use std::time::SystemTime;

use futures::TryStreamExt;
use pipeline_api::{Code, Error, MemoryBudget, Result, fault};

use crate::commit::{Committer, Mismatch, Outcome, PreparedIn, SharedCommitter, TableState};
use crate::concurrency::{Allowance, concurrently};
use crate::error::in_table;
use crate::upkeep::{Notifier, Target};

const MOST_CONCURRENT_COMMITS: usize = 64;
/// What the commits under way may take together.
const MOST_BYTES: usize = 48 << 20;

pub struct Commits {
    pub tables: Vec<TableCommit>,
    pub upkeep: Notifier,
    pub upkeep_interval: usize,
    pub prepared_at: SystemTime,
    pub budget: MemoryBudget,
}

/// One table's part of a checkpoint's commit.
pub struct TableCommit {
    pub state: TableState,
    pub committer: SharedCommitter,
}

impl Commits {
    pub async fn run(self) -> Result<()> {
        let allowance = Allowance::new(self.budget.part(MOST_BYTES));
        let commits = self.tables.iter().map(|table| async {
            let mut committer = table.committer.lock().await;
            let _memory = allowance.take(committer.memory_for(&table.state)).await;
            self.commit(table, &mut committer).await.map_err(|error| in_table(error, &table.state.table))
        });
        concurrently(commits, MOST_CONCURRENT_COMMITS).try_collect().await
    }

    async fn commit(&self, table: &TableCommit, committer: &mut Committer) -> Result<()> {
        if let Outcome::Refused(mismatch) = committer.commit(&table.state, PreparedIn::ThisSession).await? {
            return Err(mismatch.refusal(&table.state.table));
        }
        fault::point("table-committed");
        if committer.is_stale() {
            // This error is retried, so that the next session finds the table stale too, and asks for a re-snapshot.
            return Err(Error::new(Code::Conflict, Mismatch::stale().cause()));
        }

        let target = Target::new(&table.state, &table.committer);
        if committer.take_upkeep_turn(self.upkeep_interval) {
            self.upkeep.request_round(target, self.prepared_at);
        } else {
            self.upkeep.touch(target);
        }
        Ok(())
    }
}
