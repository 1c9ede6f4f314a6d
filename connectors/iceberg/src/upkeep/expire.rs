//! Expires old snapshots and deletes the files that only they had. Once a day it also deletes our own orphans.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use iceberg::spec::{ManifestFile, SnapshotRef};
use pipeline_api::{Result, fault, now_micros};

use super::Chore;
use crate::catalog::Table;
use crate::settings::{KEPT_SNAPSHOTS, OLDEST_SNAPSHOT};
use crate::{OrFatal, files, listing};

/// Where the table's properties say nothing.
const USUALLY_KEPT: u64 = 500;
/// Iceberg's default, where they give a count and no age.
const STANDARD_AGE_MS: u64 = 5 * 24 * 3_600_000;
/// So that a table with a long past catches up in steps.
const MOST_EXPIRED: usize = 1000;
/// A younger file may be about to be committed.
const ORPHAN_AGE: Duration = Duration::from_secs(24 * 3600);
/// In milliseconds since 1970.
const SWEPT_PROPERTY: &str = "pipeline.swept-at";

/// The snapshots that a branch or a tag points at.
fn referenced(table: &Table) -> Result<HashSet<i64>> {
    // The crate can look a reference up, but not list them.
    let metadata = serde_json::to_value(table.metadata())?;
    let references = metadata["refs"].as_object().into_iter().flat_map(|references| references.values());
    Ok(references
        .filter_map(|reference| reference["snapshot-id"].as_i64())
        .chain(table.metadata().current_snapshot_id())
        .collect())
}

/// None until there are enough to be worth a commit.
fn outdated(table: &Table, now: i64) -> Result<Vec<SnapshotRef>> {
    let age = table.number(OLDEST_SNAPSHOT).or(table.number(KEPT_SNAPSHOTS).map(|_| STANDARD_AGE_MS));
    let kept = table.number(KEPT_SNAPSHOTS).unwrap_or(if age.is_some() { 1 } else { USUALLY_KEPT }) as usize;
    let mut snapshots: Vec<SnapshotRef> = table.metadata().snapshots().cloned().collect();
    snapshots.sort_by_key(|snapshot| snapshot.sequence_number());
    let (count, is_old) = (snapshots.len(), |snapshot: &&SnapshotRef| {
        age.is_none_or(|age| now.saturating_sub(snapshot.timestamp_ms()) > age as i64)
    });
    snapshots.truncate(snapshots.iter().take(count.saturating_sub(kept)).take_while(is_old).count());
    if snapshots.is_empty() || 20 * snapshots.len() < count.min(20 * MOST_EXPIRED) {
        return Ok(Vec::new());
    }
    let referenced = referenced(table)?;
    Ok(snapshots
        .into_iter()
        .filter(|snapshot| !referenced.contains(&snapshot.snapshot_id()))
        .take(MOST_EXPIRED)
        .collect())
}

pub async fn expire(chore: &Chore, prepared_at: SystemTime) -> Result<()> {
    let (committer, now) = (chore.committer.lock().await, now_micros() / 1000);
    let Some(before) = chore.load(&committer).await?.filter(|table| table.property("gc.enabled") != Some("false"))
    else {
        return Ok(());
    };
    let mut expired = outdated(&before, now)?;
    if expired.is_empty() {
        return Ok(());
    }
    let sweeps = before.number(SWEPT_PROPERTY).is_none_or(|last| now - last as i64 > ORPHAN_AGE.as_millis() as i64);
    let edit =
        before.edit().remove_snapshots(&expired.iter().map(|snapshot| snapshot.snapshot_id()).collect::<Vec<_>>());
    let edit = edit
        .set_properties(sweeps.then(|| (SWEPT_PROPERTY.to_owned(), now.to_string())).into_iter().collect())
        .or_fatal()?;
    if !committer.catalog.swap(&before, edit).await? {
        return Ok(());
    }
    fault::point("expired");
    let Some(table) = chore.load(&committer).await? else { return Ok(()) };
    drop(committer);
    expired.retain(|snapshot| table.metadata().snapshot_by_id(snapshot.snapshot_id()).is_none());

    // A file is never added twice. So one that an expired snapshot shares with a kept one is also in a kept one that
    // follows an expired one, or that has a name.
    let (metadata, referenced) = (table.metadata(), referenced(&table)?);
    let is_edge = |snapshot: &&SnapshotRef| {
        referenced.contains(&snapshot.snapshot_id())
            || snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id)).is_none()
    };
    let needed = contents(&table, metadata.snapshots().filter(is_edge).cloned().collect(), &HashSet::new()).await?;
    let unused = contents(&table, expired, &needed).await?;
    let home = format!("{}/", table.home().location);
    delete(&table, unused.into_iter().filter(|path| path.starts_with(&home)).collect()).await;
    if sweeps { sweep(&table, prepared_at - ORPHAN_AGE).await } else { Ok(()) }
}

/// The paths of these snapshots' lists, manifests and live files, apart from the `known` ones.
async fn contents(table: &Table, snapshots: Vec<SnapshotRef>, known: &HashSet<String>) -> Result<HashSet<String>> {
    let (mut paths, mut manifests) = (HashSet::new(), HashMap::<String, ManifestFile>::new());
    for snapshot in snapshots {
        paths.insert(snapshot.manifest_list().to_owned());
        manifests.extend(
            listing::manifests_of(table, &snapshot)
                .await?
                .into_iter()
                .map(|manifest| (manifest.manifest_path.clone(), manifest)),
        );
    }
    manifests.retain(|path, _| !known.contains(path));
    for (path, manifest) in manifests {
        let read = table.inner.manifest_reader().read(&manifest).await.or_fatal()?;
        paths.extend(
            read.entries()
                .iter()
                .filter(|entry| entry.is_alive())
                .map(|entry| entry.file_path().to_owned())
                .chain([path]),
        );
    }
    paths.retain(|path| !known.contains(path));
    Ok(paths)
}

async fn delete(table: &Table, paths: Vec<String>) {
    stream::iter(paths)
        .for_each_concurrent(8, |path| async move { files::discard(table.inner.file_io(), &path).await })
        .await;
}

async fn sweep(table: &Table, written_before: SystemTime) -> Result<()> {
    let (home, mut old) = (table.home(), Vec::new());
    for folder in ["data", "metadata", "pending"].map(|folder| format!("{}/{folder}", home.location)) {
        let names = table.files.list(&folder, &home.prefix).await.or_fatal()?.into_iter();
        old.extend(
            names.filter(|(_, time)| *time < written_before).map(|(name, _)| (format!("{folder}/{name}"), name)),
        );
    }
    if !old.is_empty() {
        // By name, since another engine may have spelt the folder in another way.
        let needed = contents(table, table.metadata().snapshots().cloned().collect(), &HashSet::new()).await?;
        let needed: HashSet<&str> = needed.iter().filter_map(|path| path.rsplit('/').next()).collect();
        delete(
            table,
            old.into_iter().filter(|(_, name)| !needed.contains(name.as_str())).map(|(path, _)| path).collect(),
        )
        .await;
    }
    Ok(())
}
