//! Turns removals into positions in the snapshot that a commit replaces.
//!
//! **Invariant.** All that is kept here is a cache of files that never change, so another engine may compact the table at
//! any time, and a crash loses nothing.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use iceberg::arrow::type_to_arrow_type;
use pipeline_api::{Error, Result};

use crate::catalog::Table;
use crate::deletes::Positions;
use crate::index::FileIndex;
use crate::keys::{Digest, Identity};
use crate::listing::ListedFile;
use crate::removals::{Removal, RemovalsFile, RemovalsReader};
use crate::{OrFatal, files};

pub struct Resolver {
    pub identity: Identity,
    cache: PathBuf,
    indexes: HashMap<String, FileIndex>,
}

/// A data file in which removals may find their rows.
struct Candidate {
    file: ListedFile,
    /// For a file of this commit, how many rows the commit added before it.
    rows_before: Option<u64>,
    /// Another engine wrote it in a merged table, so it may hold rows of any share.
    is_mixed: bool,
}

impl Resolver {
    pub fn new(identity: Identity, cache: PathBuf) -> Self {
        Self { identity, cache, indexes: HashMap::new() }
    }

    /// The rows to delete from the `live` files and from those `added`, which are in the order of their rows.
    pub async fn resolve(
        &mut self,
        table: &Table,
        (live, deleted): (Vec<ListedFile>, &Positions),
        added: &[ListedFile],
        removals: &RemovalsFile,
        is_merged: bool,
    ) -> Result<Positions> {
        let older =
            |file: ListedFile| Candidate { is_mixed: is_merged && !files::is_own(&file.path), file, rows_before: None };
        let mut candidates: Vec<_> = live.into_iter().map(older).collect();
        let mut rows = 0;
        for file in added {
            candidates.push(Candidate { file: file.clone(), rows_before: Some(rows), is_mixed: false });
            rows += file.rows;
        }
        let paths: HashSet<&String> = candidates.iter().map(|candidate| &candidate.file.path).collect();
        self.indexes.retain(|path, _| paths.contains(path));

        let mut positions = Positions::new();
        let mut unmatched = 0;
        let mut reader = RemovalsReader::open(table.inner.file_io(), removals).await?;
        while let Some(part) = reader.next().await? {
            let mut wanted = Wanted::new(part, self.identity.is_key);
            for candidate in &candidates {
                self.search(table, candidate, deleted, &mut wanted, &mut positions).await?;
            }
            if wanted.takes_anothers_row() {
                return Err(Error::fatal(
                    "another engine has rewritten it, and mixed rows of several source tables that have the same key. \
                     Roll that rewrite back; or drop the table, and let `pipeline resnapshot` fill it again",
                ));
            }
            unmatched += wanted.unmatched();
        }
        if unmatched > 0 {
            tracing::warn!("{unmatched} changes of {} found no old row in Iceberg that was equal to theirs", table.id);
        }
        Ok(positions)
    }

    async fn search(
        &mut self,
        table: &Table,
        candidate: &Candidate,
        deleted: &Positions,
        wanted: &mut Wanted,
        positions: &mut Positions,
    ) -> Result<()> {
        let ListedFile { path, orders: (least, greatest), .. } = &candidate.file;
        let start = wanted.digests.partition_point(|digest| digest.order < *least);
        let end = wanted.digests.partition_point(|digest| digest.order <= *greatest);
        if start >= end {
            return Ok(());
        }
        if !self.indexes.contains_key(path) {
            let type_of = |id: &i32| {
                let field = table.metadata().current_schema().field_by_id(*id);
                type_to_arrow_type(
                    &field.ok_or_else(|| Error::fatal(format!("field {id} has been dropped")))?.field_type,
                )
                .or_fatal()
            };
            let types = self.identity.fields.iter().map(type_of).collect::<Result<Vec<_>>>()?;
            let index = FileIndex::build(table.inner.file_io(), path, &self.identity, &types, &self.cache).await?;
            self.indexes.insert(path.clone(), index);
        }
        let earlier = [deleted.get(path), positions.get(path)];
        let mut hits = Vec::new();
        let Wanted { digests, claims, in_mixed_files } = wanted;
        self.indexes[path].find(&digests[start..end], |index, position| {
            let is_live = !earlier.iter().flatten().any(|deleted| deleted.contains(position));
            if is_live && claims.claim(start + index, candidate.rows_before.map(|rows| rows + position)) {
                hits.push(position);
                in_mixed_files.extend(candidate.is_mixed.then_some(start + index));
            }
        })?;
        if !hits.is_empty() {
            hits.sort_unstable();
            positions.entry(path.clone()).or_default().extend(hits);
        }
        Ok(())
    }
}

/// Removals, grouped by digest.
struct Wanted {
    digests: Vec<Digest>,
    claims: Claims,
    /// The groups that have taken a row from a mixed file.
    in_mixed_files: Vec<usize>,
}

struct Claims {
    /// Each removal's `rows_before`, rising within a group.
    limits: Vec<u64>,
    /// For each digest, the part of `limits` that can still take a row.
    groups: Vec<std::ops::Range<u32>>,
    /// A key's removal takes every earlier row that has the key. Without a key, it takes one row that is equal.
    takes_all: bool,
    /// For each digest, its removals less the rows that they have taken.
    spare: Vec<i32>,
}

impl Wanted {
    fn new(mut removals: Vec<Removal>, takes_all: bool) -> Self {
        removals.sort_unstable();
        let mut digests = Vec::new();
        let mut groups = Vec::new();
        let mut end = 0;
        for group in removals.chunk_by(|a, b| a.digest == b.digest) {
            digests.push(group[0].digest);
            groups.push(end..end + group.len() as u32);
            end += group.len() as u32;
        }
        let limits = removals.iter().map(|removal| removal.rows_before).collect();
        let spare = groups.iter().map(|group| group.len() as i32).collect();
        Self { digests, claims: Claims { limits, groups, takes_all, spare }, in_mixed_files: Vec::new() }
    }

    /// A key's removal need not find a row: a table that is copied again has one for each row that it reads.
    fn unmatched(&self) -> i32 {
        if self.claims.takes_all { 0 } else { self.claims.spare.iter().sum() }
    }

    /// A source has one row for a key, so a key that loses more rows than it has removals is also another source's.
    fn takes_anothers_row(&self) -> bool {
        self.in_mixed_files.iter().any(|group| self.claims.spare[*group] < 0)
    }
}

impl Claims {
    /// Whether a removal takes this row. Rows must be offered oldest first. `row` counts within the commit, if it is new.
    fn claim(&mut self, group: usize, row: Option<u64>) -> bool {
        let (group, spare) = (&mut self.groups[group], &mut self.spare[group]);
        while group.start < group.end && row.is_some_and(|row| self.limits[group.start as usize] <= row) {
            group.start += 1;
        }
        let is_taken = group.start < group.end;
        *spare -= i32::from(is_taken);
        group.start += u32::from(is_taken && !self.takes_all);
        is_taken
    }
}
