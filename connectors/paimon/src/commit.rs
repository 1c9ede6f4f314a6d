//! Makes one table's files visible, exactly once, while Paimon's compaction job commits beside us.
//!
//! **Invariant.** A commit has happened exactly if a snapshot after its base has our user and its identifier. A snapshot
//! is created only where there is none, and only after all before it have been looked at. So [`Committer::apply`] may be
//! repeated, also by two instances at once.
//!
//! **Crashes.** The checkpoint holds the commit with its files, and recovery applies it again. If the snapshots that
//! would tell have expired by then, a marker that is written once the commit is confirmed does, or else the table's
//! files.
//!
//! **Lost snapshots.** Paimon's own writers check that an id is free and then rename their file, which replaces one that
//! we have created in between. So a commit stays in the state until it has been applied once more, after
//! [`Committer::settle_time`]. A snapshot that is replaced later than that fails the check of the next commit's base.

use std::time::Duration;

use pipeline_api::{Code, Error, Marker, Result, now_micros};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::folder::{MarkerFile, TableFolder};
use crate::format::manifest::{Entry, Manifest, NewFile};
use crate::format::{CommitKind, PartitionFolders, Schema, Snapshot};
use crate::table_options;

const MARKER_PROPERTY: &str = "pipeline.marker";
const ATTEMPTS: usize = 20;
/// Each commit of the compaction job leaves far fewer manifests than this.
const MANIFESTS_TO_WARN_AT: usize = 500;

/// Checkpoints store this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Commit {
    /// Its checkpoint's id is the commit's identifier.
    pub marker: Marker,
    /// The table's latest snapshot before the commit could begin.
    pub base: Option<SnapshotMark>,
    /// The table's earlier rows go before the files are added.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncates: bool,
    pub files: Vec<NewFile>,
}

/// What the state remembers of a snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotMark {
    pub id: i64,
    /// This tells it from another snapshot that has got its id after a rollback.
    delta_list: String,
    records: i64,
}

impl From<&Snapshot> for SnapshotMark {
    fn from(snapshot: &Snapshot) -> Self {
        Self { id: snapshot.id, delta_list: snapshot.delta_manifest_list.clone(), records: snapshot.total_record_count }
    }
}

/// What has happened to a table since a mark.
struct History {
    latest: Option<Snapshot>,
    /// Our own snapshots, the latest first.
    own: Vec<Snapshot>,
    /// Some of the snapshots have expired.
    has_gap: bool,
    /// Another writer has replaced files with an INSERT OVERWRITE.
    is_overwritten: bool,
    /// The marker of our last commit, if that is among those snapshots or may be among the expired ones.
    marker: Option<Marker>,
}

#[derive(Clone)]
pub struct Committer {
    pub folder: TableFolder,
    table_id: Uuid,
    user: String,
}

impl Committer {
    pub fn new(folder: TableFolder, table_id: Uuid, lineage: Uuid) -> Self {
        Self { folder, table_id, user: format!("pipeline-{lineage}") }
    }

    /// How long another writer may take from its check to its rename. In a bucket those are two requests.
    pub fn settle_time(&self) -> Duration {
        Duration::from_millis(if self.folder.is_local() { 50 } else { 2000 })
    }

    /// The table's present schema. This fails if the table is no longer ours to write.
    pub fn schema(&self) -> Result<Schema> {
        let schema = self.folder.schema()?.filter(|schema| schema.table_id() == Some(self.table_id));
        let schema = schema.ok_or_else(|| Error::new(Code::DestinationChanged, "it has been dropped or replaced"))?;
        table_options::check(&schema)?;
        Ok(schema)
    }

    /// Returns the latest snapshot. This fails unless `last` is still there, and no commit of ours has followed that of
    /// `checkpoint`.
    pub fn latest_after(&self, last: Option<&SnapshotMark>, checkpoint: u64) -> Result<Option<SnapshotMark>> {
        let (latest, marker) = self.progress_since(last)?;
        check_not_ahead(marker.as_ref(), checkpoint)?;
        Ok(latest)
    }

    /// The latest snapshot, and the marker of our last commit if that may have come after `since`.
    pub fn progress_since(&self, since: Option<&SnapshotMark>) -> Result<(Option<SnapshotMark>, Option<Marker>)> {
        let history = self.history(since)?;
        Ok((history.latest.as_ref().map(SnapshotMark::from), history.marker))
    }

    /// Fails if another writer may have given the rows new sequence numbers, as an INSERT OVERWRITE does. A sweep would
    /// then take the rows that the re-snapshot has written for old ones.
    pub fn check_not_renumbered(&self, since: Option<&SnapshotMark>) -> Result<()> {
        let history = self.history(since)?;
        if history.is_overwritten || history.has_gap {
            return Err(Error::new(Code::DestinationChanged, "it may have been overwritten during a re-snapshot"));
        }
        Ok(())
    }

    fn history(&self, since: Option<&SnapshotMark>) -> Result<History> {
        let latest = self.folder.latest_snapshot()?;
        let latest_id = latest.as_ref().map_or(0, |latest| latest.id);
        let read = |id| if id == latest_id { Ok(latest.clone()) } else { self.folder.snapshot(id) };
        if let Some(mark) = since
            && (latest_id < mark.id || read(mark.id)?.is_some_and(|found| found.delta_manifest_list != mark.delta_list))
        {
            let message = format!("its snapshot {} has been rolled back or replaced", mark.id);
            return Err(Error::new(Code::DestinationRolledBack, message));
        }

        let mut own = Vec::new();
        let mut has_gap = false;
        let mut is_overwritten = false;
        for id in (since.map_or(1, |mark| mark.id + 1)..=latest_id).rev() {
            let Some(snapshot) = read(id)? else {
                has_gap = true;
                break;
            };
            if snapshot.commit_user == self.user {
                own.push(snapshot);
            } else {
                is_overwritten |= snapshot.commit_kind == CommitKind::Overwrite;
            }
        }
        let marker = match own.first().and_then(|snapshot| snapshot.properties.as_ref()?.get(MARKER_PROPERTY)) {
            Some(text) => Some(Marker::decode(text.as_bytes())?),
            None if has_gap => self.folder.marker(MarkerFile::Committed)?,
            None => None,
        };
        Ok(History { latest, own, has_gap, is_overwritten, marker })
    }

    /// Makes the commit unless it has happened, and returns the snapshot that has all of it. With `is_repeated`, time may
    /// have passed since its files were written.
    pub fn apply(&self, commit: &Commit, is_repeated: bool) -> Result<Option<SnapshotMark>> {
        let snapshot = self.create_snapshots(commit, is_repeated)?;
        self.folder.set_marker(MarkerFile::Committed, &commit.marker)?;
        Ok(snapshot)
    }

    /// Applies the commit once more, after [`Self::settle_time`].
    pub fn confirm(&self, commit: &Commit) -> Result<Option<SnapshotMark>> {
        let snapshot = self.create_snapshots(commit, true)?;
        self.folder.set_marker(MarkerFile::Confirmed, &commit.marker)?;
        Ok(snapshot)
    }

    fn is_confirmed(&self, commit: &Commit) -> Result<bool> {
        let confirmed = self.folder.marker(MarkerFile::Confirmed)?;
        Ok(confirmed.is_some_and(|marker| marker.checkpoint == commit.marker.checkpoint))
    }

    fn create_snapshots(&self, commit: &Commit, is_repeated: bool) -> Result<Option<SnapshotMark>> {
        let entries: Vec<Entry> = commit.files.iter().map(Entry::adding).collect();
        for _ in 0..ATTEMPTS {
            let History { latest, own, has_gap, marker, .. } = self.history(commit.base.as_ref())?;
            check_not_ahead(marker.as_ref(), commit.marker.checkpoint)?;
            if let Some(appended) = own.iter().find(|snapshot| snapshot.commit_kind == CommitKind::Append) {
                return Ok(Some(appended.into()));
            }
            if has_gap && (self.is_confirmed(commit)? || self.shows(commit, latest.as_ref())?) {
                return Ok(latest.as_ref().map(SnapshotMark::from));
            }

            let schema = self.schema()?;
            let is_marked = marker.is_some_and(|marker| marker.checkpoint == commit.marker.checkpoint);
            if has_gap && is_marked && schema.buckets() > 0 && !entries.is_empty() {
                // A compaction may have dropped its rows, or another writer may have replaced its snapshot.
                return Err(untold());
            }
            if is_repeated {
                self.check_files(&schema, &entries)?;
            }
            // The compaction job does not learn of files that an OVERWRITE adds, so those get a snapshot of their own.
            if commit.truncates && own.is_empty() && !self.delete_all(latest.as_ref(), &schema, Some(&commit.marker))? {
                continue;
            }
            if entries.is_empty() {
                return Ok(own.first().or(latest.as_ref()).map(SnapshotMark::from));
            }
            check_buckets(&schema, &entries)?;
            if let Some(snapshot) = self.create(latest.as_ref(), &schema, Some(&commit.marker), &entries)? {
                return Ok(Some((&snapshot).into()));
            }
        }
        Err(outrun())
    }

    /// Empties the table outside any commit of a checkpoint, and returns its latest snapshot then. That has no manifest,
    /// since readers fail at one of other partition columns, even if all its files are deleted.
    pub fn clear(&self, schema: &Schema) -> Result<Option<SnapshotMark>> {
        // Recovery must not take this for the commit that came before it.
        let other = Self { user: format!("{}-clear", self.user), ..self.clone() };
        for _ in 0..ATTEMPTS {
            let latest = self.folder.latest_snapshot()?;
            if other.delete_all(latest.as_ref(), schema, None)?
                && let Some(empty) = other.create(latest.as_ref(), schema, None, &[])?
            {
                return Ok(Some((&empty).into()));
            }
        }
        Err(outrun())
    }

    /// Returns `true` if `latest` has no files. Otherwise it tries to delete them, and the caller must look again.
    fn delete_all(&self, latest: Option<&Snapshot>, schema: &Schema, marker: Option<&Marker>) -> Result<bool> {
        let deletions: Vec<Entry> = self.folder.live_files(latest)?.into_iter().map(Entry::deleting).collect();
        if !deletions.is_empty() && self.create(latest, schema, marker, &deletions)?.is_some() {
            std::thread::sleep(self.settle_time());
        }
        Ok(deletions.is_empty())
    }

    /// Whether the table's files show a commit whose snapshot may have expired.
    fn shows(&self, commit: &Commit, latest: Option<&Snapshot>) -> Result<bool> {
        let Some(first) = commit.files.iter().min_by_key(|file| file.min_sequence) else { return Ok(false) };
        let is_keyed = first.total_buckets > 0;
        if is_keyed {
            // A compaction keeps sequence numbers. If it has dropped all these rows, they were deletes that may come again.
            return Ok(self.folder.live_files(latest)?.iter().any(|file| file.max_sequence() >= first.min_sequence));
        }

        // A compaction keeps the number of an append table's rows.
        let before = commit.base.as_ref().map_or(0, |base| base.records);
        let after = commit.files.iter().map(|file| file.rows).sum::<i64>() + if commit.truncates { 0 } else { before };
        match latest.map_or(0, |latest| latest.total_record_count) {
            records if before != after && (records == before || records == after) => Ok(records == after),
            _ => Err(untold()),
        }
    }

    fn check_files(&self, schema: &Schema, entries: &[Entry]) -> Result<()> {
        let partitions = PartitionFolders::of(schema)?;
        for entry in entries {
            let file = self.folder.data_file(&partitions, entry)?;
            if file.read_range(0..1)?.is_none() {
                return Err(Error::new(
                    Code::DestinationChanged,
                    format!("{file} was removed before it was committed"),
                ));
            }
        }
        Ok(())
    }

    /// The entries either all add files or all delete them. Returns `None` if another commit has come first.
    fn create(
        &self,
        latest: Option<&Snapshot>,
        schema: &Schema,
        marker: Option<&Marker>,
        entries: &[Entry],
    ) -> Result<Option<Snapshot>> {
        let base = self.folder.manifests(latest.filter(|latest| latest.total_record_count > 0))?;
        if !base.is_empty() && base.len() % MANIFESTS_TO_WARN_AT == 0 {
            tracing::warn!(
                "{} has had {} commits without a compaction, and reads slow down with each. Run Paimon's compaction job",
                self.folder,
                base.len()
            );
        }

        let is_append = entries.iter().all(Entry::is_added);
        let rows: i64 = entries.iter().map(Entry::rows).sum();
        let delta_record_count = if is_append { rows } else { -rows };
        let delta =
            if entries.is_empty() { Vec::new() } else { vec![self.folder.create_manifest(entries, schema.id)?] };
        let snapshot = Snapshot {
            version: Snapshot::VERSION,
            id: latest.map_or(1, |latest| latest.id + 1),
            schema_id: schema.id,
            base_manifest_list: self.folder.create_list(&base)?,
            delta_manifest_list: self.folder.create_list(&delta)?,
            commit_user: self.user.clone(),
            // Paimon gives the greatest identifier to a commit that belongs to no checkpoint.
            commit_identifier: marker.map_or(i64::MAX, |marker| marker.checkpoint as i64),
            commit_kind: if is_append { CommitKind::Append } else { CommitKind::Overwrite },
            // Expiry and time travel take these times to rise.
            time_millis: (now_micros() / 1000).max(latest.map_or(0, |latest| latest.time_millis)),
            total_record_count: latest.map_or(0, |latest| latest.total_record_count) + delta_record_count,
            delta_record_count,
            index_manifest: latest.and_then(|latest| latest.index_manifest.clone()).filter(|_| is_append),
            watermark: latest.and_then(|latest| latest.watermark),
            next_row_id: latest.and_then(|latest| latest.next_row_id),
            properties: marker.map(|marker| [(MARKER_PROPERTY.to_owned(), marker.encode())].into()),
        };
        if self.folder.create_snapshot(&snapshot)? {
            return Ok(Some(snapshot));
        }
        for name in
            delta.iter().map(Manifest::name).chain([&*snapshot.base_manifest_list, &snapshot.delta_manifest_list])
        {
            self.folder.remove_manifest(name)?;
        }
        Ok(None)
    }
}

/// With another number of buckets, a key's rows would lie in two of them.
pub fn check_buckets(schema: &Schema, entries: &[Entry]) -> Result<()> {
    let buckets = i64::from(schema.buckets());
    let Some(other) = entries.iter().map(Entry::total_buckets).find(|own| *own != buckets) else { return Ok(()) };
    let message = format!("its option `bucket` is {buckets}, and it has files for {other} buckets");
    let fix =
        format!("set the option back to {other}. To rescale, stop the pipeline first, and end with INSERT OVERWRITE");
    Err(Error::new(Code::UnsupportedTable, message).with_fix(fix))
}

fn untold() -> Error {
    Error::new(Code::DestinationChanged, "its snapshots have expired, and nothing tells whether it has the last commit")
}

fn outrun() -> Error {
    Error::new(Code::Conflict, "other writers keep committing first")
}

fn check_not_ahead(marker: Option<&Marker>, checkpoint: u64) -> Result<()> {
    let Some(later) = marker.filter(|marker| marker.checkpoint > checkpoint) else { return Ok(()) };
    let message = format!("it holds checkpoint {}, of which the state does not know", later.checkpoint);
    Err(Error::new(Code::StateMismatch, message)
        .with_fix("use the latest state; or start from the savepoint with `--rewind`"))
}
