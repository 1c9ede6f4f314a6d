//! Expires old snapshots and deletes the files that only they had. Once a day it also deletes our own orphans.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use iceberg::spec::{ManifestFile, SnapshotRef, TableMetadataBuilder};
use pipeline_api::{Result, fault, now_micros};

use super::{Chore, hourly};
use crate::catalog::Table;
use crate::commit::recopy_property;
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

/// The snapshots that are too old, oldest first, whether or not a tag keeps them.
fn outdated(table: &Table, now: i64) -> Vec<SnapshotRef> {
    let age = table.number(OLDEST_SNAPSHOT).or(table.number(KEPT_SNAPSHOTS).map(|_| STANDARD_AGE_MS));
    let kept = table.number(KEPT_SNAPSHOTS).unwrap_or(if age.is_some() { 1 } else { USUALLY_KEPT }) as usize;
    let mut snapshots: Vec<SnapshotRef> = table.metadata().snapshots().cloned().collect();
    snapshots.sort_by_key(|snapshot| snapshot.sequence_number());
    let count = snapshots.len();
    let is_old =
        |snapshot: &&SnapshotRef| age.is_none_or(|age| now.saturating_sub(snapshot.timestamp_ms()) > age as i64);
    snapshots.truncate(snapshots.iter().take(count.saturating_sub(kept)).take_while(is_old).count());
    snapshots
}

/// The snapshots to expire, and the edit that does it. `None` until there are enough to be worth a commit.
fn plan(table: &Table, now: i64) -> Result<Option<(Vec<SnapshotRef>, TableMetadataBuilder)>> {
    let mut expired = outdated(table, now);
    let threshold = table.metadata().snapshots().count().div_ceil(20).clamp(1, MOST_EXPIRED);
    if expired.len() < threshold {
        return Ok(None);
    }
    let mut references = hourly::references(table)?;
    // A table's own settings say all that it is to keep.
    let is_by_default = table.property(OLDEST_SNAPSHOT).is_none() && table.property(KEPT_SNAPSHOTS).is_none();
    let edit = hourly::retag(table, if is_by_default { &expired } else { &[] }, now, &mut references, table.edit())?;
    let referenced: HashSet<i64> = references.into_values().chain(table.metadata().current_snapshot_id()).collect();
    expired.retain(|snapshot| !referenced.contains(&snapshot.snapshot_id()));
    expired.truncate(MOST_EXPIRED);
    let ids: Vec<i64> = expired.iter().map(|snapshot| snapshot.snapshot_id()).collect();
    Ok((expired.len() >= threshold).then(|| (expired, edit.remove_snapshots(&ids))))
}

pub async fn expire(chore: &Chore, prepared_at: SystemTime) -> Result<()> {
    let committer = chore.committer.lock().await;
    let now = now_micros() / 1000;
    let Some(before) = chore.load(&committer).await?.filter(|table| table.property("gc.enabled") != Some("false"))
    else {
        return Ok(());
    };
    let Some((mut expired, edit)) = plan(&before, now)? else { return Ok(()) };
    // A copy that is under way still needs its old removals.
    let is_copied = before.property(&recopy_property(None)).is_some();
    let is_sweep_due =
        before.number(SWEPT_PROPERTY).is_none_or(|last| now - last as i64 > ORPHAN_AGE.as_millis() as i64);
    let sweeps = is_sweep_due && !is_copied;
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

    let unused = find_unused(&table, expired).await?;
    let home = format!("{}/", table.home().location);
    delete(&table, unused.into_keys().filter(|path| path.starts_with(&home)).collect()).await;
    if sweeps { sweep(&table, prepared_at - ORPHAN_AGE).await } else { Ok(()) }
}

/// Paths, each with the sequence number of the snapshot that added it. No earlier snapshot can have it.
type Contents = HashMap<String, i64>;

/// What only the `expired` snapshots had.
async fn find_unused(table: &Table, expired: Vec<SnapshotRef>) -> Result<Contents> {
    let metadata = table.metadata();
    let (hourly_tags, others): (Vec<_>, Vec<_>) =
        hourly::references(table)?.into_iter().partition(|(name, _)| hourly::is_hourly(name));
    let is_among = |references: &[(String, i64)], id: i64| references.iter().any(|(_, referenced)| *referenced == id);
    let is_hourly_alone = |id: i64| is_among(&hourly_tags, id) && !is_among(&others, id);
    // A file is never added twice. So one that an expired snapshot shares with a kept one is also in a kept one that
    // follows an expired one, or that has a name.
    let is_edge = |snapshot: &&SnapshotRef| {
        let follows_gap = snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id)).is_none();
        is_among(&others, snapshot.snapshot_id()) || (follows_gap && !is_hourly_alone(snapshot.snapshot_id()))
    };
    let needed = contents(table, metadata.snapshots().filter(is_edge).cloned().collect(), &Contents::new()).await?;
    let mut unused = contents(table, expired, &needed).await?;

    // There are many hourly tags, and as a rule only the latest is as young as an unused file.
    let mut tagged: Vec<&SnapshotRef> = hourly_tags.iter().filter_map(|(_, id)| metadata.snapshot_by_id(*id)).collect();
    tagged.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.sequence_number()));
    for snapshot in tagged {
        if unused.values().any(|added| *added <= snapshot.sequence_number()) {
            let kept = contents(table, vec![snapshot.clone()], &needed).await?;
            unused.retain(|path, _| !kept.contains_key(path));
        }
    }
    Ok(unused)
}

/// These snapshots' lists, manifests and live files, apart from the `known` ones.
async fn contents(table: &Table, snapshots: Vec<SnapshotRef>, known: &Contents) -> Result<Contents> {
    let mut paths = Contents::new();
    let mut manifests = HashMap::<String, ManifestFile>::new();
    for snapshot in snapshots {
        paths.insert(snapshot.manifest_list().to_owned(), snapshot.sequence_number());
        let listed = listing::manifests_of(table, &snapshot).await?;
        manifests.extend(listed.into_iter().map(|manifest| (manifest.manifest_path.clone(), manifest)));
    }
    manifests.retain(|path, _| !known.contains_key(path));
    for (path, manifest) in manifests {
        let read = table.inner.manifest_reader().read(&manifest).await.or_fatal()?;
        for entry in read.entries().iter().filter(|entry| entry.is_alive()) {
            paths.insert(entry.file_path().to_owned(), entry.file_sequence_number.unwrap_or(0));
        }
        paths.insert(path, manifest.sequence_number);
    }
    paths.retain(|path, _| !known.contains_key(path));
    Ok(paths)
}

async fn delete(table: &Table, paths: Vec<String>) {
    stream::iter(paths)
        .for_each_concurrent(8, |path| async move { files::discard(table.inner.file_io(), &path).await })
        .await;
}

async fn sweep(table: &Table, written_before: SystemTime) -> Result<()> {
    let home = table.home();
    let mut old = Vec::new();
    for folder in ["data", "metadata", "pending"].map(|folder| format!("{}/{folder}", home.location)) {
        let names = table.files.list(&folder, &home.prefix).await.or_fatal()?.into_iter();
        old.extend(
            names.filter(|(_, time)| *time < written_before).map(|(name, _)| (format!("{folder}/{name}"), name)),
        );
    }
    if !old.is_empty() {
        // By name, since another engine may have spelt the folder in another way.
        let needed = contents(table, table.metadata().snapshots().cloned().collect(), &Contents::new()).await?;
        let needed: HashSet<&str> = needed.keys().filter_map(|path| path.rsplit('/').next()).collect();
        delete(
            table,
            old.into_iter().filter(|(_, name)| !needed.contains(name.as_str())).map(|(path, _)| path).collect(),
        )
        .await;
    }
    Ok(())
}
