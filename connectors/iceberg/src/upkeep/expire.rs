//! Expires old Iceberg snapshots, and has the files deleted that only they had. Once a day our own orphans go too.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use iceberg::spec::{SnapshotRef, TableMetadataBuilder};
use pipeline_api::{Code, Result, fault, now_micros};

use super::target::Target;
use super::unused_files::{delete_expired_files, delete_orphans};
use crate::error::OrCode;
use crate::table::{Table, hourly_tags, properties, rebuild};

/// This many snapshots are kept where the table's properties say nothing.
const DEFAULT_KEPT: u64 = 500;
/// This is Iceberg's default age, for a table whose properties give a count and no age.
const DEFAULT_AGE_MS: u64 = 5 * 24 * 3_600_000;
/// One commit expires at most this many, so that a table with a long past catches up in steps.
const MOST_EXPIRED: usize = 1000;
/// A younger file is not taken for an orphan, since it may be about to be committed.
const ORPHAN_AGE: Duration = Duration::from_secs(24 * 3600);

struct Expiry {
    snapshots: Vec<SnapshotRef>,
    /// The edit that removes them.
    edit: TableMetadataBuilder,
}

/// Every file that was written before `prepared_at` must have been committed, or never will be.
pub async fn expire(target: &Target, prepared_at: SystemTime) -> Result<()> {
    let committer = target.committer.lock().await;
    let now_ms = now_micros() / 1000;
    let Some(before) = target.load(&committer).await? else {
        return Ok(());
    };
    // The many commits of a rebuild must not push out the snapshots that readers can travel to, before they have the new table.
    if before.property(properties::GC_ENABLED) == Some("false") || before.rebuild().is_some() {
        return Ok(());
    }
    let Some(Expiry { mut snapshots, mut edit }) = plan(&before, now_ms)? else {
        return Ok(());
    };

    let deletes_orphans = are_orphans_due(&before, now_ms);
    if deletes_orphans {
        let time = [(properties::ORPHANS_DELETED_AT.to_owned(), now_ms.to_string())];
        edit = edit.set_properties(time.into()).or_code(Code::Internal)?;
    }
    if !committer.catalog.swap(&before, edit).await? {
        return Ok(());
    }
    fault::point("expired");

    let Some(table) = target.load(&committer).await? else {
        return Ok(());
    };
    drop(committer);
    snapshots.retain(|snapshot| table.metadata().snapshot_by_id(snapshot.snapshot_id()).is_none());
    tracing::debug!("expired {} snapshots of Iceberg table {}", snapshots.len(), table.id);

    delete_expired_files(&table, snapshots).await?;
    if deletes_orphans {
        delete_orphans(&table, prepared_at - ORPHAN_AGE).await?;
    }
    Ok(())
}

fn are_orphans_due(table: &Table, now_ms: i64) -> bool {
    // A re-snapshot that is under way still needs its old removals.
    if table.has_property(&properties::resnapshot_after(None)) {
        return false;
    }
    let last_time = table.number(properties::ORPHANS_DELETED_AT);
    last_time.is_none_or(|last_ms| now_ms - last_ms as i64 > ORPHAN_AGE.as_millis() as i64)
}

/// Returns `None` until there are enough snapshots to be worth a commit, which is a twentieth of all.
fn plan(table: &Table, now_ms: i64) -> Result<Option<Expiry>> {
    let enough = table.metadata().snapshots().count().div_ceil(20).clamp(1, MOST_EXPIRED);
    let mut snapshots = outdated(table, now_ms);
    if snapshots.len() < enough {
        return Ok(None);
    }

    // A table's own settings say all that it is to keep, so it gets no hourly tags.
    let has_own_settings =
        table.has_property(properties::MOST_SNAPSHOT_AGE) || table.has_property(properties::LEAST_KEPT_SNAPSHOTS);
    let taggable: &[SnapshotRef] = if has_own_settings { &[] } else { &snapshots };
    let mut references = hourly_tags::references(table)?;
    let edit = hourly_tags::retag(table, taggable, now_ms, &mut references)?;

    let referenced: HashSet<i64> = references.into_values().chain(table.metadata().current_snapshot_id()).collect();
    snapshots.retain(|snapshot| !referenced.contains(&snapshot.snapshot_id()));
    snapshots.truncate(MOST_EXPIRED);
    if snapshots.len() < enough {
        return Ok(None);
    }

    let ids: Vec<i64> = snapshots.iter().map(|snapshot| snapshot.snapshot_id()).collect();
    Ok(Some(Expiry { snapshots, edit: edit.remove_snapshots(&ids) }))
}

/// The snapshots that are too old, oldest first, whether or not a tag keeps them.
fn outdated(table: &Table, now_ms: i64) -> Vec<SnapshotRef> {
    let given_age = table.number(properties::MOST_SNAPSHOT_AGE);
    let given_count = table.number(properties::LEAST_KEPT_SNAPSHOTS);
    let most_age_ms = if given_count.is_some() { given_age.or(Some(DEFAULT_AGE_MS)) } else { given_age };
    let least_kept = given_count.unwrap_or(if given_age.is_some() { 1 } else { DEFAULT_KEPT });

    let mut snapshots: Vec<SnapshotRef> = table.metadata().snapshots().cloned().collect();
    snapshots.sort_by_key(|snapshot| snapshot.sequence_number());
    // A rebuild's snapshots do not count, or they would push out the table that a query may still be reading.
    let mut kept = 0;
    while kept < least_kept
        && let Some(newest) = snapshots.pop()
    {
        kept += u64::from(!rebuild::has_made(&newest));
    }

    let is_old = |snapshot: &SnapshotRef| {
        most_age_ms.is_none_or(|age| now_ms.saturating_sub(snapshot.timestamp_ms()) > age as i64)
    };
    snapshots.into_iter().take_while(is_old).collect()
}
