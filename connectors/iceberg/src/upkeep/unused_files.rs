//! Deletes the files that no Iceberg snapshot needs.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use futures::{StreamExt, stream};
use iceberg::spec::{ManifestFile, SnapshotRef};
use pipeline_api::{Code, Result};

use crate::error::OrCode;
use crate::snapshot::listing;
use crate::storage::discard;
use crate::table::{Table, hourly_tags};

const MOST_CONCURRENT_DELETES: usize = 8;

/// Paths, each with the sequence number of the snapshot that added it. No earlier snapshot can have the file.
type Contents = HashMap<String, i64>;

/// Deletes what only the `expired` snapshots had, as far as no other table may have it.
pub async fn delete_expired_files(table: &Table, expired: Vec<SnapshotRef>) -> Result<()> {
    let unused = find_unused(table, expired).await?;
    let factory = table.file_factory();
    delete(table, unused.into_keys().filter(|path| factory.owns(path)).collect()).await;
    Ok(())
}

/// Deletes the files that a pipeline wrote for this table before that time, and that no snapshot has.
pub async fn delete_orphans(table: &Table, written_before: SystemTime) -> Result<()> {
    let factory = table.file_factory();
    let mut old = Vec::new();
    for folder in factory.folders() {
        for entry in table.storage.list(folder, "").await.or_code(Code::Io)? {
            if entry.written_at < written_before && factory.has_named(&entry.name) {
                old.push(format!("{folder}/{}", entry.name));
            }
        }
    }
    if old.is_empty() {
        return Ok(());
    }

    let snapshots: Vec<SnapshotRef> = table.metadata().snapshots().cloned().collect();
    let needed = contents(table, &snapshots, &Contents::new()).await?;
    // Files are compared by their names, since another engine may write the same folder in another way.
    let needed_names: HashSet<&str> = needed.keys().map(|path| file_name(path)).collect();
    old.retain(|path| !needed_names.contains(file_name(path)));
    tracing::debug!("deleting {} orphan files of Iceberg table {}", old.len(), table.id);
    delete(table, old).await;
    Ok(())
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Finds what only the `expired` snapshots had.
async fn find_unused(table: &Table, expired: Vec<SnapshotRef>) -> Result<Contents> {
    let metadata = table.metadata();
    let mut hourly = HashSet::new();
    let mut named = HashSet::new();
    for (name, id) in hourly_tags::references(table)? {
        if hourly_tags::is_hourly(&name) {
            hourly.insert(id);
        } else {
            named.insert(id);
        }
    }

    // A file is never added twice. So a file that an expired snapshot shares with a kept one is also in a kept one that
    // follows an expired one, or that has a name.
    let mut witnesses = Vec::new();
    for snapshot in metadata.snapshots() {
        let id = snapshot.snapshot_id();
        let follows_gap = snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id)).is_none();
        if named.contains(&id) || (follows_gap && !hourly.contains(&id)) {
            witnesses.push(snapshot.clone());
        }
    }
    let needed = contents(table, &witnesses, &Contents::new()).await?;
    let mut unused = contents(table, &expired, &needed).await?;

    // There are many hourly tags, and as a rule only the latest is as young as an unused file.
    let mut tagged: Vec<&SnapshotRef> = hourly.iter().filter_map(|id| metadata.snapshot_by_id(*id)).collect();
    tagged.sort_by_key(|snapshot| Reverse(snapshot.sequence_number()));
    for snapshot in tagged {
        if unused.values().any(|added| *added <= snapshot.sequence_number()) {
            let kept = contents(table, std::slice::from_ref(snapshot), &needed).await?;
            unused.retain(|path, _| !kept.contains_key(path));
        }
    }
    Ok(unused)
}

/// The manifest lists, manifests and live files of these snapshots, apart from the `known` ones.
async fn contents(table: &Table, snapshots: &[SnapshotRef], known: &Contents) -> Result<Contents> {
    let mut paths = Contents::new();
    let mut manifests = HashMap::<String, ManifestFile>::new();
    for snapshot in snapshots {
        paths.insert(snapshot.manifest_list().to_owned(), snapshot.sequence_number());
        for manifest in listing::manifests_of(table, snapshot).await? {
            manifests.insert(manifest.manifest_path.clone(), manifest);
        }
    }

    manifests.retain(|path, _| !known.contains_key(path));
    for (path, manifest) in manifests {
        for entry in listing::read_manifest(table, &manifest).await?.entries() {
            if entry.is_alive() {
                paths.insert(entry.file_path().to_owned(), entry.file_sequence_number.unwrap_or(0));
            }
        }
        paths.insert(path, manifest.sequence_number);
    }

    paths.retain(|path, _| !known.contains_key(path));
    Ok(paths)
}

async fn delete(table: &Table, paths: Vec<String>) {
    let delete_one = |path: String| async move { discard(table.io(), &path).await };
    stream::iter(paths).for_each_concurrent(MOST_CONCURRENT_DELETES, delete_one).await;
}
