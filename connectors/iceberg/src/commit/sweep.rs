//! Finds what a TRUNCATE, or the end of a re-snapshot, takes out of a table.
//!
//! Our own files go whole, by their sequence numbers. A file that another engine has written meanwhile may hold both
//! old and new rows, and those are told apart by the keys that the re-snapshot has written.

use std::collections::HashSet;
use std::path::Path;

use pipeline_api::{Code, Result};
use roaring::RoaringTreemap;

use super::owners::Owners;
use super::resolver::{ALL_REMOVALS, Candidate, FileSource, Resolver, Rows};
use crate::error::OrCode;
use crate::format::{Removals, RowIdentity};
use crate::snapshot::listing::ListedFile;
use crate::snapshot::{Positions, unite};
use crate::table::Table;

/// The ids of an origin's entries with this sequence number or a lower one. A deletion vector goes with its data file.
pub fn obsolete_entries(live: &[ListedFile], owners: &Owners, origin: usize, sequence: i64) -> HashSet<String> {
    let mut obsolete = HashSet::new();
    for file in live {
        if file.vector.is_none() && owners.of(&file.path) == Some(origin) && file.sequence <= sequence {
            obsolete.insert(file.id());
        }
    }
    for file in live {
        if file.vector.as_ref().is_some_and(|vector| obsolete.contains(&vector.data_file)) {
            obsolete.insert(file.id());
        }
    }

    // If another engine's file stays, so must the delete files, since they may hold what the origin has deleted in it.
    if !remaining_foreign_files(live, &obsolete).is_empty() {
        for file in live.iter().filter(|file| !file.is_data() && file.vector.is_none()) {
            obsolete.remove(&file.path);
        }
    }
    obsolete
}

pub fn remaining_foreign_files<'a>(live: &'a [ListedFile], obsolete: &HashSet<String>) -> Vec<&'a ListedFile> {
    live.iter().filter(|file| file.is_foreign_data() && !obsolete.contains(&file.path)).collect()
}

/// The keys that a re-snapshot has written.
pub struct WrittenKeys<'a> {
    pub files: &'a [Removals],
    pub identity: &'a RowIdentity,
}

/// Finds the rows in `files` that are not yet `deleted`, and whose keys the re-snapshot has not written. Returns `None`
/// if a file of those keys has been lost.
pub async fn find_old_rows(
    table: &Table,
    files: &[&ListedFile],
    deleted: &Positions,
    written: WrittenKeys<'_>,
    cache: &Path,
) -> Result<Option<Positions>> {
    let candidates: Vec<_> = files.iter().map(|file| Candidate { file, source: FileSource::Committed }).collect();
    let mut resolver = Resolver::new(written.identity, cache);
    let mut left_alone = deleted.clone();
    for keys in written.files {
        if let Some(file) = keys.file()
            && !is_intact(table, &file.path, file.bytes).await?
        {
            return Ok(None);
        }
        let rows = Rows { candidates: &candidates, deleted: &left_alone, preferred: None };
        let new_rows = resolver.resolve(table, rows, keys, ALL_REMOVALS).await?.rows;
        unite(&mut left_alone, &new_rows);
    }

    let mut old_rows = Positions::new();
    for file in files {
        let mut rows = RoaringTreemap::new();
        rows.insert_range(0..file.rows);
        rows -= left_alone.remove(&file.path).unwrap_or_default();
        if !rows.is_empty() {
            old_rows.insert(file.path.clone(), rows);
        }
    }
    Ok(Some(old_rows))
}

/// Whether a file that a checkpoint names is still there, with its whole size.
pub async fn is_intact(table: &Table, path: &str, bytes: u64) -> Result<bool> {
    let file = table.io().new_input(path).or_code(Code::Io)?;
    Ok(file.exists().await.or_code(Code::Io)? && file.metadata().await.or_code(Code::Io)?.size == bytes)
}
