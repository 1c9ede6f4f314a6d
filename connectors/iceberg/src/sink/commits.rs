//! Commits one checkpoint to all the tables that it changes, several at a time.
//!
//! Where the catalog can, a group of tables is swapped in one request. Whatever goes wrong with that, each table is then
//! committed by itself, which first looks at its marker.

use std::sync::Arc;
use std::time::SystemTime;

use futures::TryStreamExt;
use futures::future::join_all;
use pipeline_api::{Code, Error, MemoryBudget, Result, fault};
use tokio::sync::MutexGuard;

use crate::catalog::Catalog;
use crate::commit::{Committer, Mismatch, Outcome, PreparedIn, SharedCommitter, TableState};
use crate::concurrency::{Allowance, concurrently};
use crate::error::in_table;
use crate::upkeep::{Notifier, Target};

const MOST_CONCURRENT_COMMITS: usize = 64;
/// What the commits under way may take together.
const MOST_BYTES: usize = 48 << 20;

pub struct Commits {
    pub catalog: Arc<dyn Catalog>,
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

/// A table of a group, with the lock on its committer.
type Member<'a> = (&'a TableCommit, MutexGuard<'a, Committer>);

impl Commits {
    pub async fn run(self) -> Result<()> {
        let most_bytes = self.budget.part(MOST_BYTES);
        let allowance = Allowance::new(most_bytes);
        let group_size = self.catalog.most_tables_per_swap();
        let groups = self.tables.chunks(group_size).map(|group| async {
            let mut members = Vec::new();
            for table in group.iter() {
                members.push((table, table.committer.lock().await));
            }
            let bytes: u64 = members.iter().map(|(table, committer)| committer.memory_for(&table.state)).sum();
            let mut are_committed = vec![false; members.len()];
            if members.len() > 1 && bytes <= most_bytes as u64 {
                let _memory = allowance.take(bytes).await;
                are_committed = self.commit_together(&mut members).await;
            }

            let commits = members
                .into_iter()
                .zip(are_committed)
                .map(|(member, is_committed)| self.finish(member, is_committed, &allowance));
            concurrently(commits, group_size).try_collect::<()>().await
        });
        concurrently(groups, MOST_CONCURRENT_COMMITS.div_ceil(group_size)).try_collect().await
    }

    /// Returns for each member whether it is known to be committed.
    async fn commit_together(&self, members: &mut [Member<'_>]) -> Vec<bool> {
        let stages = join_all(members.iter_mut().map(|(table, committer)| committer.stage(&table.state))).await;
        let (staged, edits): (Vec<_>, Vec<_>) = stages.into_iter().map(|stage| stage.ok().flatten().unzip()).unzip();
        let edits: Vec<_> =
            staged.iter().flatten().map(|staged| &staged.table).zip(edits.into_iter().flatten()).collect();
        let count = edits.len();
        match if edits.is_empty() { Ok(false) } else { self.catalog.swap_all(edits).await } {
            Ok(true) => tracing::debug!("swapped the metadata of {count} Iceberg tables in one commit"),
            outcome => {
                tracing::debug!("{count} Iceberg tables have not been swapped in one commit: {outcome:?}");
                return vec![false; members.len()];
            }
        }

        let are_committed = staged.iter().map(Option::is_some).collect();
        let mut completions = Vec::new();
        for ((table, committer), staged) in members.iter_mut().zip(staged) {
            completions.extend(staged.map(|staged| committer.complete(staged, &table.state)));
        }
        join_all(completions).await;
        are_committed
    }

    async fn finish(
        &self,
        (table, mut committer): Member<'_>,
        is_committed: bool,
        allowance: &Allowance,
    ) -> Result<()> {
        let outcome = async {
            if !is_committed {
                let _memory = allowance.take(committer.memory_for(&table.state)).await;
                if let Outcome::Refused(mismatch) = committer.commit(&table.state, PreparedIn::ThisSession).await? {
                    return Err(mismatch.refusal(&table.state.table));
                }
            }
            self.follow_up(table, &mut committer)
        };
        outcome.await.map_err(|error| in_table(error, &table.state.table))
    }

    fn follow_up(&self, table: &TableCommit, committer: &mut Committer) -> Result<()> {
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
