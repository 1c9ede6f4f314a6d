//! Turns removals into the positions of rows, in the Iceberg snapshot that a commit replaces.
//!
//! **Invariant.** All that is kept here is a cache of files that never change, so another engine may compact the table
//! at any time.
//!
//! **Crashes.** The indexes are built again.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use pipeline_api::{Code, Error, Result};
use pipeline_tables::{Digest, RemovalMatcher};
use roaring::RoaringTreemap;

use super::file_index::FileIndex;
use crate::concurrency::{Allowance, CONCURRENT_FILES, concurrently};
use crate::format::{OrderRange, Removals, RemovalsReader, RowIdentity};
use crate::snapshot::Positions;
use crate::snapshot::listing::ListedFile;
use crate::table::Table;

/// The range for [`Resolver::resolve`] that leaves no removal out.
pub const ALL_REMOVALS: RangeInclusive<u64> = 0..=u64::MAX;

/// All tables share this for the indexes that are being built.
static INDEXING: Allowance = Allowance::new(24 << 20);

pub struct Resolver {
    identity: RowIdentity,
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

/// The rows that removals may take.
pub struct Rows<'a> {
    /// The files that the commit adds must come last, in the order of their rows.
    pub candidates: &'a [Candidate<'a>],
    pub deleted: &'a Positions,
    /// These are taken before any equal row.
    pub preferred: Option<&'a Positions>,
}

pub struct Resolved {
    pub rows: Positions,
    /// See [`RemovalMatcher::unmatched`].
    pub unmatched: i32,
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

    /// The entry's resolver, or a new one in its place if it has another identity.
    pub fn cached<'a>(entry: Entry<'a, usize, Self>, identity: &RowIdentity, cache: &Path) -> &'a mut Self {
        let resolver = entry.or_insert_with(|| Self::new(identity, cache));
        if resolver.identity != *identity {
            *resolver = Self::new(identity, cache);
        }
        resolver
    }

    /// Finds the rows that `removals` take. Only the removals within `rows_before` count.
    pub async fn resolve(
        &mut self,
        table: &Table,
        Rows { candidates, deleted, preferred }: Rows<'_>,
        removals: &Removals,
        rows_before: RangeInclusive<u64>,
    ) -> Result<Resolved> {
        let paths: HashSet<&String> = candidates.iter().map(|candidate| &candidate.file.path).collect();
        self.indexes.retain(|path, _| paths.contains(path));

        let mut taken = Positions::new();
        let mut unmatched = 0;
        let mut reader = RemovalsReader::new(table.io(), removals);
        while let Some(mut part) = reader.next_part().await? {
            part.retain(|removal| rows_before.contains(&removal.rows_before));
            let reach = part.iter().map(|removal| removal.rows_before).max().unwrap_or(0);
            let matcher = RemovalMatcher::new(part, self.identity.matching());
            let keys = matcher.keys();
            let searched: Vec<&Candidate> = candidates
                .iter()
                .filter(|candidate| candidate.starts_before(reach) && !candidate.keys_within(&keys).is_empty())
                .collect();
            self.build_indexes(table, &searched).await?;

            let mut search = Search { matcher, keys_in_mixed_files: Vec::new() };
            for candidate in &searched {
                if let Some(only) = preferred.and_then(|preferred| preferred.get(&candidate.file.path)) {
                    self.search_file(candidate, Some(only), deleted, &mut search, &mut taken)?;
                }
            }
            for candidate in searched {
                self.search_file(candidate, None, deleted, &mut search, &mut taken)?;
            }
            search.check_origins()?;
            unmatched += search.matcher.unmatched();
        }
        Ok(Resolved { rows: taken, unmatched })
    }

    async fn build_indexes(&mut self, table: &Table, candidates: &[&Candidate<'_>]) -> Result<()> {
        let Self { identity, cache, indexes } = self;
        let (identity, cache) = (&*identity, &*cache);
        let files = candidates.iter().map(|candidate| candidate.file).filter(|file| !indexes.contains_key(&file.path));
        let builds = files.map(|file| async move {
            let _memory = INDEXING.take(FileIndex::memory_for(file)).await;
            Ok((file.path.clone(), FileIndex::build(table, file.sized_path(), identity, cache).await?))
        });
        let built: Vec<_> = concurrently(builds, CONCURRENT_FILES).try_collect().await?;
        indexes.extend(built);
        Ok(())
    }

    /// Offers the live rows of a file that has an index to the removals, and adds those that they take to `taken`.
    fn search_file(
        &self,
        candidate: &Candidate<'_>,
        only: Option<&RoaringTreemap>,
        deleted: &Positions,
        search: &mut Search,
        taken: &mut Positions,
    ) -> Result<()> {
        let path = &candidate.file.path;
        let keys = search.matcher.keys();
        let Range { start, end } = candidate.keys_within(&keys);

        let gone = [deleted.get(path), taken.get(path)];
        let mut positions = Vec::new();
        self.indexes[path].find(&keys[start..end], |index, position| {
            let is_live = !gone.iter().flatten().any(|rows| rows.contains(position));
            if is_live
                && only.is_none_or(|only| only.contains(position))
                && search.offer(start + index, candidate.source, position)
            {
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

impl Candidate<'_> {
    /// Whether the file has a row that is older than the commit's row with this number.
    fn starts_before(&self, row: u64) -> bool {
        !matches!(self.source, FileSource::Added { rows_before } if rows_before >= row)
    }

    /// Those of the sorted keys that lie within the file's bounds.
    fn keys_within(&self, keys: &[Digest]) -> Range<usize> {
        let OrderRange { least, greatest } = self.file.orders;
        keys.partition_point(|key| key.order < least)..keys.partition_point(|key| key.order <= greatest)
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
