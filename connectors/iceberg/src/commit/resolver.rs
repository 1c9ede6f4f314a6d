//! Turns removals into the positions of rows, in the Iceberg snapshot that a commit replaces.
//!
//! **Invariant.** All that is kept here is a cache of files that never change, so another engine may compact the table
//! at any time.
//!
//! **Crashes.** The indexes are built again.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use pipeline_api::{Code, Error, Result, counted};
use pipeline_tables::RemovalMatcher;

use super::file_index::FileIndex;
use crate::format::{RemovalsFile, RemovalsReader, RowIdentity};
use crate::snapshot::Positions;
use crate::snapshot::listing::ListedFile;
use crate::table::Table;

/// The range for [`Resolver::resolve`] that leaves no removal out.
pub const ALL_REMOVALS: RangeInclusive<u64> = 0..=u64::MAX;

pub struct Resolver {
    pub identity: RowIdentity,
    cache: PathBuf,
    /// The index of each data file that has been searched, by the file's path.
    indexes: HashMap<String, FileIndex>,
}

/// A data file in which removals may find their rows.
pub struct Candidate<'a> {
    pub file: &'a ListedFile,
    pub source: FileSource,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileSource {
    /// The table has the file already, and its rows are all of the removals' origin.
    Committed,
    /// Another engine wrote the file in a merged table, so it may hold rows of any origin.
    Mixed,
    /// The same commit adds the file, after this many other rows.
    Added { rows_before: u64 },
}

/// The search for one part of the removals.
struct Search {
    matcher: RemovalMatcher,
    /// The keys that have taken a row from a mixed file, by their index in the matcher.
    keys_in_mixed_files: Vec<usize>,
}

impl Resolver {
    pub fn new(identity: &RowIdentity, cache: &Path) -> Self {
        Self { identity: identity.clone(), cache: cache.to_owned(), indexes: HashMap::new() }
    }

    /// Finds the rows that `removals` take, among those that are not yet `deleted`. The files that the commit adds must
    /// come last among `candidates`, in the order of their rows. Only the removals within `rows_before` count.
    pub async fn resolve(
        &mut self,
        table: &Table,
        candidates: &[Candidate<'_>],
        deleted: &Positions,
        removals: &RemovalsFile,
        rows_before: RangeInclusive<u64>,
    ) -> Result<Positions> {
        let paths: HashSet<&String> = candidates.iter().map(|candidate| &candidate.file.path).collect();
        self.indexes.retain(|path, _| paths.contains(path));

        let mut taken = Positions::new();
        let mut unmatched = 0;
        let mut reader = RemovalsReader::open(table.io(), removals).await?;
        while let Some(mut part) = reader.next_part().await? {
            part.retain(|removal| rows_before.contains(&removal.rows_before));
            let matcher = RemovalMatcher::new(part, self.identity.matching());
            let mut search = Search { matcher, keys_in_mixed_files: Vec::new() };
            for candidate in candidates {
                self.search_file(table, candidate, deleted, &mut search, &mut taken).await?;
            }
            search.check_origins()?;
            unmatched += search.matcher.unmatched();
        }

        if unmatched > 0 {
            tracing::warn!("Iceberg table {} had no equal old row for {}", table.id, counted(unmatched, "change"));
        }
        Ok(taken)
    }

    /// Offers a file's live rows to the removals, and adds those that they take to `taken`.
    async fn search_file(
        &mut self,
        table: &Table,
        candidate: &Candidate<'_>,
        deleted: &Positions,
        search: &mut Search,
        taken: &mut Positions,
    ) -> Result<()> {
        let ListedFile { path, orders, .. } = candidate.file;
        let keys = search.matcher.keys();
        let start = keys.partition_point(|key| key.order < orders.least);
        let end = keys.partition_point(|key| key.order <= orders.greatest);
        if start >= end {
            return Ok(());
        }
        if !self.indexes.contains_key(path) {
            let index = FileIndex::build(table, candidate.file.sized_path(), &self.identity, &self.cache).await?;
            self.indexes.insert(path.clone(), index);
        }

        let gone = [deleted.get(path), taken.get(path)];
        let mut positions = Vec::new();
        self.indexes[path].find(&keys[start..end], |index, position| {
            let is_live = !gone.iter().flatten().any(|rows| rows.contains(position));
            if is_live && search.offer(start + index, candidate.source, position) {
                positions.push(position);
            }
        })?;

        if !positions.is_empty() {
            positions.sort_unstable();
            taken.entry(path.clone()).or_default().extend(positions);
        }
        Ok(())
    }
}

impl Search {
    /// Returns whether a removal takes the row.
    #[inline]
    fn offer(&mut self, key: usize, source: FileSource, position: u64) -> bool {
        let new_row = match source {
            FileSource::Added { rows_before } => Some(rows_before + position),
            FileSource::Committed | FileSource::Mixed => None,
        };
        let is_taken = self.matcher.offer(key, new_row);
        if is_taken && source == FileSource::Mixed {
            self.keys_in_mixed_files.push(key);
        }
        is_taken
    }

    /// An origin has one row for a key. So a key that loses more rows than it has removals is also another origin's.
    fn check_origins(&self) -> Result<()> {
        if self.keys_in_mixed_files.iter().any(|key| self.matcher.has_taken_duplicates(*key)) {
            let message = "another engine has rewritten it, and mixed rows of several source tables that have the same \
                           key. Roll that rewrite back; or drop the table, and let `pipeline resnapshot` fill it again";
            return Err(Error::new(Code::DestinationChanged, message));
        }
        Ok(())
    }
}
