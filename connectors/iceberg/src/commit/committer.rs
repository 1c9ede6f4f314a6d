//! Commits a checkpoint to one table.
//!
//! **Invariant.** The marker changes in the same swap as the rows. Each attempt loads the table anew and looks at the
//! marker first, so a commit can be repeated any number of times, by any run, and takes effect once.
//!
//! **Crashes.** Before the swap, the files that an attempt wrote are left unused. No file that a checkpoint names is
//! deleted until the swap is known to have happened.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures::TryStreamExt;
use iceberg::spec::{FormatVersion, ManifestFile, TableMetadataBuilder};
use pipeline_api::{Code, Error, Marker, Result};
use tokio::sync::Mutex;

use super::draft::{Draft, TableCache, draft};
use super::mismatch::Mismatch;
use super::state::TableState;
use super::sweep::is_intact;
use crate::catalog::{Catalog, DropOutcome};
use crate::concurrency::{CONCURRENT_FILES, concurrently};
use crate::error::OrCode;
use crate::format::Removals;
use crate::snapshot::deletes::Deletes;
use crate::snapshot::listing::ListedFile;
use crate::snapshot::{Purpose, Revision, write_snapshot};
use crate::storage::discard;
use crate::table::{Table, history, properties};

const MOST_ATTEMPTS: usize = 10;

/// The stream and the upkeep share a table's committer. Whoever changes the table holds its lock.
pub type SharedCommitter = Arc<Mutex<Committer>>;

pub struct Committer {
    pub catalog: Arc<dyn Catalog>,
    pub cache: TableCache,
    /// The sequence number of the last Iceberg snapshot that was written here.
    sequence: i64,
    /// What `sequence` was when upkeep was last due.
    sequence_at_upkeep: i64,
    /// The table has [`properties::STALE`], as of its last commit here.
    is_stale: bool,
    /// How many snapshots the table had when it was last loaded here, and its last sequence number then.
    snapshots: usize,
    loaded_sequence: i64,
}

/// When the files of a pending commit were written.
#[derive(Clone, Copy, PartialEq)]
pub enum PreparedIn {
    ThisSession,
    /// The files have been lying about since, and some may have been lost.
    EarlierSession,
}

#[must_use]
pub enum Outcome {
    /// The table is as the state says.
    Committed,
    Refused(Mismatch),
}

/// A table, and the checkpoint in its marker.
struct MarkedTable {
    table: Table,
    checkpoint: u64,
}

/// A commit whose files are all written, and which only waits for its swap.
pub struct Staged {
    pub table: Table,
    effect: Effect,
}

/// What a swap means for the committer.
struct Effect {
    revision: Revision,
    is_stale: bool,
    sweeps: bool,
}

enum Attempt {
    Committed,
    /// Another writer came first.
    Overtaken,
    Refused(Mismatch),
}

impl Committer {
    /// `folder` takes files that can be made again.
    pub fn new(catalog: Arc<dyn Catalog>, folder: PathBuf) -> Self {
        Self {
            catalog,
            cache: TableCache::new(folder),
            sequence: 0,
            sequence_at_upkeep: 0,
            is_stale: false,
            snapshots: 0,
            loaded_sequence: 0,
        }
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// About how much memory the commit of `state` takes.
    pub fn memory_for(&self, state: &TableState) -> u64 {
        (512 << 10) + self.snapshots as u64 * (3 << 10) + state.memory()
    }

    /// The table's last sequence number, as far as it is known without a request.
    pub fn known_sequence(&self) -> i64 {
        self.sequence.max(self.loaded_sequence)
    }

    /// Whether the table has had `interval` snapshots since this last returned `true`.
    pub fn take_upkeep_turn(&mut self, interval: usize) -> bool {
        let is_due = self.sequence >= self.sequence_at_upkeep + interval as i64;
        if is_due {
            self.sequence_at_upkeep = self.sequence;
        }
        is_due
    }

    /// Brings the table to `state`, whether or not an earlier run has done so.
    pub async fn commit(&mut self, state: &TableState, prepared: PreparedIn) -> Result<Outcome> {
        for _ in 0..MOST_ATTEMPTS {
            let Some(found) = self.load(state).await? else {
                if state.drops_table() {
                    return Ok(Outcome::Committed);
                }
                return Ok(Outcome::Refused(Mismatch::Changed("it has been dropped or replaced".to_owned())));
            };
            self.note(&found.table);

            match self.attempt(&found, state, prepared).await {
                Ok(Attempt::Committed) => {
                    discard_removals(&found.table, state).await;
                    return Ok(Outcome::Committed);
                }
                Ok(Attempt::Overtaken) => {}
                // Either only the reply was lost, or a run that has just been replaced has finished this very commit.
                _ if self.has_marker_moved(state, found.checkpoint).await => {
                    tracing::debug!("the marker of Iceberg table {} has moved during a failed commit", state.table);
                }
                Ok(Attempt::Refused(mismatch)) => return Ok(Outcome::Refused(mismatch)),
                Err(error) => return Err(error),
            }
        }
        Err(Error::new(Code::Conflict, format!("another writer committed first, {MOST_ATTEMPTS} times in a row")))
    }

    /// Does all of this session's commit but the swap, and returns the edit for that. Returns `None` unless the table is
    /// just as the commit expects, so that [`Self::commit`] must deal with it.
    pub async fn stage(&mut self, state: &TableState) -> Result<Option<(Staged, TableMetadataBuilder)>> {
        let Some(marker) = state.next_marker().filter(|_| !state.drops_table()) else { return Ok(None) };
        let Some(found) = self.load(state).await? else { return Ok(None) };
        self.note(&found.table);
        if obstacle(&found, state, PreparedIn::ThisSession).await?.is_some() {
            return Ok(None);
        }
        let (effect, edit) = self.write_files(&found.table, state, marker).await?;
        Ok(Some((Staged { table: found.table, effect }, edit)))
    }

    /// Ends a commit whose swap has happened.
    pub async fn complete(&mut self, staged: Staged, state: &TableState) {
        self.apply(&staged.effect, true);
        discard_removals(&staged.table, state).await;
    }

    fn note(&mut self, loaded: &Table) {
        self.is_stale = loaded.has_property(properties::STALE);
        self.snapshots = loaded.metadata().snapshots().len();
        self.loaded_sequence = loaded.metadata().last_sequence_number();
    }

    async fn load(&self, state: &TableState) -> Result<Option<MarkedTable>> {
        let Some(table) = self.catalog.load_same(&state.table, state.uuid).await? else {
            return Ok(None);
        };
        Ok(Some(MarkedTable { checkpoint: table.marker()?.checkpoint, table }))
    }

    async fn has_marker_moved(&self, state: &TableState, checkpoint: u64) -> bool {
        matches!(self.load(state).await, Ok(Some(now)) if now.checkpoint != checkpoint)
    }

    async fn attempt(&mut self, found: &MarkedTable, state: &TableState, prepared: PreparedIn) -> Result<Attempt> {
        let table = &found.table;
        if state.drops_table() {
            tracing::debug!("dropping Iceberg table {}", table.id);
            return Ok(match self.catalog.drop_table(table).await? {
                DropOutcome::Dropped => Attempt::Committed,
                DropOutcome::Refused(answer) => Attempt::Refused(Mismatch::Undroppable(answer)),
            });
        }

        if let Some(outcome) = obstacle(found, state, prepared).await? {
            return Ok(outcome);
        }
        let Some(marker) = state.next_marker() else { return Ok(Attempt::Committed) };

        let started = Instant::now();
        let (effect, edit) = self.write_files(table, state, marker).await?;
        let is_swapped = self.catalog.swap(table, edit).await?;
        self.apply(&effect, is_swapped);
        if !is_swapped {
            return Ok(Attempt::Overtaken);
        }
        tracing::debug!(
            "committed checkpoint {} to Iceberg table {} in {:?}, with {} files added and {} removed",
            marker.checkpoint,
            table.id,
            started.elapsed(),
            effect.revision.added.len(),
            effect.revision.removed.len(),
        );
        Ok(Attempt::Committed)
    }

    /// Writes the delete files and the manifests of a pending commit.
    async fn write_files(
        &mut self,
        table: &Table,
        state: &TableState,
        marker: &Marker,
    ) -> Result<(Effect, TableMetadataBuilder)> {
        if table.metadata().format_version() == FormatVersion::V1 {
            return Err(Error::new(Code::UnsupportedTable, "it has format version 1, which has no deletes"));
        }
        let Draft { manifests, revision, edit, is_stale, sweeps } =
            draft(&mut self.cache, table, state, marker).await?;
        let edit = self.add_snapshot(table, manifests, &revision, Purpose::Checkpoint(marker.checkpoint), edit).await?;
        Ok((Effect { revision, is_stale, sweeps }, edit))
    }

    fn apply(&mut self, effect: &Effect, is_swapped: bool) {
        self.is_stale = effect.is_stale;
        if effect.sweeps {
            self.cache.deletes = Deletes::default();
        } else if is_swapped {
            self.cache.deletes.apply(&effect.revision);
        }
    }

    /// Lists the files of these manifests, and brings the cache of deleted rows up to date with them.
    pub async fn load_files(&mut self, table: &Table, manifests: &[ManifestFile]) -> Result<Vec<ListedFile>> {
        let live = self.cache.listing.live_files(table, manifests).await?;
        self.cache.deletes.load(table, &live).await?;
        Ok(live)
    }

    /// Commits a revision together with `edit`. An empty revision makes no snapshot. `manifests` are those of the
    /// table's current snapshot. Returns `false` if another writer came first.
    pub async fn publish(
        &mut self,
        table: &Table,
        manifests: Vec<ManifestFile>,
        revision: &Revision,
        purpose: Purpose,
        edit: TableMetadataBuilder,
    ) -> Result<bool> {
        let edit = self.add_snapshot(table, manifests, revision, purpose, edit).await?;
        let is_swapped = self.catalog.swap(table, edit).await?;
        if is_swapped {
            self.cache.deletes.apply(revision);
        }
        Ok(is_swapped)
    }

    async fn add_snapshot(
        &mut self,
        table: &Table,
        manifests: Vec<ManifestFile>,
        revision: &Revision,
        purpose: Purpose,
        edit: TableMetadataBuilder,
    ) -> Result<TableMetadataBuilder> {
        if revision.is_empty() {
            return Ok(edit);
        }
        let snapshot = write_snapshot(table, manifests, &self.cache.listing, revision, purpose).await?;
        self.sequence = snapshot.sequence_number();
        edit.set_branch_snapshot(snapshot, table.branch()).or_code(Code::Internal)
    }
}

/// How an attempt ends without a swap, if the table needs none or cannot take this one.
async fn obstacle(found: &MarkedTable, state: &TableState, prepared: PreparedIn) -> Result<Option<Attempt>> {
    let table = &found.table;
    let expected = state.next_marker().map_or(state.checkpoint, |marker| marker.checkpoint);
    if found.checkpoint != expected && !state.has_rows_of(found.checkpoint) {
        let cause = format!("it holds checkpoint {}, and the state expects {expected}", found.checkpoint);
        return Ok(Some(Attempt::Refused(Mismatch::Changed(cause))));
    }
    if history::is_rolled_back(table)? {
        return Ok(Some(Attempt::Refused(Mismatch::RolledBack)));
    }
    if state.next_marker().is_none() || found.checkpoint == expected {
        tracing::debug!("Iceberg table {} holds checkpoint {} already", table.id, found.checkpoint);
        return Ok(Some(Attempt::Committed));
    }

    if prepared == PreparedIn::ThisSession && table.rebuild().is_some() && state.rebuild.is_none() {
        return Err(Error::new(Code::Conflict, "another writer has begun to rebuild it"));
    }
    if prepared == PreparedIn::EarlierSession
        && let Some(path) = find_lost_file(table, state).await?
    {
        return Ok(Some(Attempt::Refused(Mismatch::Damaged(format!("{path} has been lost before it was committed")))));
    }
    Ok(None)
}

async fn discard_removals(table: &Table, state: &TableState) {
    for removals in state.spent_removals() {
        discard(table.io(), &removals.path).await;
    }
}

/// Finds a file of the pending commit that is gone or cut short. Another program may have taken it for an orphan. And
/// removals are deleted once their commit is done, so that commit cannot be done again on a table that has been
/// restored.
async fn find_lost_file(table: &Table, state: &TableState) -> Result<Option<String>> {
    let mut files = Vec::new();
    for pending in state.pending() {
        files.extend(
            pending.data_files(table)?.iter().map(|file| (file.file_path().to_owned(), file.file_size_in_bytes())),
        );
        let removals = pending.removals.iter().chain(pending.soft_removals()).filter_map(Removals::file);
        files.extend(removals.map(|file| (file.path.clone(), file.bytes)));
    }

    let checks = files
        .into_iter()
        .map(|(path, bytes)| async move { Ok((!is_intact(table, &path, bytes).await?).then_some(path)) });
    let lost: Vec<Option<String>> = concurrently(checks, CONCURRENT_FILES).try_collect().await?;
    Ok(lost.into_iter().flatten().next())
}
