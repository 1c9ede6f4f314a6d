//! Works out the Iceberg snapshot and the properties with which one attempt commits a checkpoint.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use iceberg::spec::{DataFile, ManifestFile, TableMetadataBuilder};
use pipeline_api::{Code, Marker, Result, Sweep, counted};

use super::owners::Owners;
use super::part;
use super::resolver::{ALL_REMOVALS, Candidate, FileSource, Resolver, Rows};
use super::state::{FoundAgain, PendingCommit, TableState};
use super::sweep::{self, WrittenKeys};
use crate::error::OrCode;
use crate::format::{Removals, RowIdentity};
use crate::snapshot::deletes::{Deletes, OriginDeletes};
use crate::snapshot::listing::{self, ListedFile, Listing};
use crate::snapshot::{Positions, Revision, unite};
use crate::table::{Mode, Table, hourly_tags, properties};

/// What is kept of a table's files from one commit to the next. All of it can be read again.
pub struct TableCache {
    pub listing: Listing,
    pub deletes: Deletes,
    /// The resolver of each origin, by the origin's index.
    resolvers: HashMap<usize, Resolver>,
    /// The same for each [`FoundAgain`] of an origin.
    finders: HashMap<usize, HashMap<usize, Resolver>>,
    /// The folder for the resolvers' indexes.
    folder: PathBuf,
}

/// A commit whose delete files have been written.
pub struct Draft {
    /// The manifests of the snapshot that the commit replaces.
    pub manifests: Vec<ManifestFile>,
    pub revision: Revision,
    /// The change of the table's properties, which includes the marker.
    pub edit: TableMetadataBuilder,
    /// The commit leaves the table with [`properties::STALE`].
    pub is_stale: bool,
    /// The commit removes whole files for a TRUNCATE or a re-snapshot.
    pub sweeps: bool,
}

/// One origin's part of an attempt.
pub(super) struct OriginCommit<'a> {
    index: usize,
    pub label: Option<String>,
    pub pending: &'a PendingCommit,
    data_files: Vec<DataFile>,
    /// The same files, as the table will list them.
    pub added: Vec<ListedFile>,
    /// The value that [`properties::resnapshot_after`] is to have.
    resnapshot_after: Option<i64>,
    /// The origin's files with this sequence number or a lower one go, or lose the rows of [`Self::part`].
    pub obsolete_through: Option<i64>,
    /// This is `None` if those files go whole.
    pub part: Option<Sweep>,
}

impl<'a> OriginCommit<'a> {
    fn all(table: &Table, state: &'a TableState) -> Result<Vec<Self>> {
        let mut commits = Vec::new();
        for (index, origin) in state.origins().enumerate() {
            let Some(pending) = &origin.pending else {
                continue;
            };
            let effects = &pending.effects;
            let label = state.label(index);

            let mark = if effects.marks_old_rows {
                Some(table.metadata().last_sequence_number())
            } else if effects.empties_table {
                None
            } else {
                table.property(&properties::resnapshot_after(label.as_deref())).and_then(|text| text.parse().ok())
            };
            let obsolete_through = if effects.truncates || effects.empties_table {
                Some(i64::MAX)
            } else if effects.sweeps_old_rows {
                mark
            } else {
                None
            };
            let goes_on = origin.sweep.is_resnapshotting && !effects.sweeps_old_rows;
            let resnapshot_after = if goes_on { mark } else { None };

            let data_files = pending.data_files(table)?;
            let list = |file: &DataFile| ListedFile::new(file, pending.spec_id, 0, &pending.identity);
            let added = data_files.iter().map(list).collect();
            // A file may hold marked rows, which stay.
            let part = effects.part.clone().or((Mode::of(table) == Mode::SoftDelete).then(Sweep::all));
            let part = part.filter(|_| !effects.empties_table);
            commits.push(Self { index, label, pending, data_files, added, resnapshot_after, obsolete_through, part });
        }
        Ok(commits)
    }

    fn removes_rows(&self) -> bool {
        let has_removals = self.pending.removals.is_some() || self.pending.soft_removals().next().is_some();
        has_removals || self.obsolete_through.is_some() || !self.pending.effects.cuts.is_empty()
    }

    /// The data files in which this origin's removals may find their rows. Those that go whole need no search.
    fn candidates<'b>(&'b self, live: &'b [ListedFile], owners: &Owners) -> Vec<Candidate<'b>> {
        let mut candidates = Vec::new();
        for file in live.iter().filter(|file| file.is_data()) {
            let is_obsolete =
                self.part.is_none() && self.obsolete_through.is_some_and(|sequence| file.sequence <= sequence);
            if owners.of(&file.path).is_none_or(|owner| owner == self.index && !is_obsolete) {
                let source = if owners.is_mixed(&file.path) { FileSource::Mixed } else { FileSource::Committed };
                candidates.push(Candidate { file, source });
            }
        }

        let mut rows_before = 0;
        for file in &self.added {
            candidates.push(Candidate { file, source: FileSource::Added { rows_before } });
            rows_before += file.rows;
        }
        candidates
    }
}

impl TableCache {
    pub fn new(folder: PathBuf) -> Self {
        let (resolvers, finders) = Default::default();
        Self { listing: Listing::default(), deletes: Deletes::default(), resolvers, finders, folder }
    }
}

/// Works out the pending commit of `state`, and writes its delete files.
pub async fn draft(cache: &mut TableCache, table: &Table, state: &TableState, marker: &Marker) -> Result<Draft> {
    let mut origins = OriginCommit::all(table, state)?;
    let mut revision = Revision::default();
    for origin in &mut origins {
        for file in origin.data_files.drain(..) {
            revision.add(origin.pending.spec_id, file);
        }
    }

    let empties_table = origins.iter().any(|origin| origin.pending.effects.empties_table);
    let is_stale = table.has_property(properties::STALE) && !empties_table;
    let mut drafter = Drafter { cache, table, state, owners: Owners::new(state), revision, is_stale };

    let manifests = listing::current_manifests(table).await?;
    let mut live = Vec::new();
    let mut deletes = Vec::new();
    for origin in origins.iter().filter(|origin| origin.removes_rows()) {
        drafter.cache.listing.use_identity(&origin.pending.identity);
        live = drafter.cache.listing.live_files(table, &manifests).await?;
        if empties_table {
            drafter.revision.removed.extend(live.drain(..).map(|file| file.id()));
        }

        let positions = match Mode::of(table) {
            Mode::SoftDelete => drafter.mark_rows(origin, &manifests, &live).await?,
            Mode::Upsert | Mode::Changelog => drafter.remove_rows(origin, &manifests, &live).await?,
        };
        deletes.push(OriginDeletes { label: origin.label.clone(), positions });
    }

    let added = drafter.revision.added.iter();
    live.extend(added.map(|added| ListedFile::new(&added.file, added.spec_id, 0, &RowIdentity::default())));
    drafter.cache.deletes.write(table, &live, &deletes, &mut drafter.revision).await?;

    let edit = drafter.edit_properties(&origins, marker)?;
    Ok(Draft { manifests, edit, revision: drafter.revision, is_stale: drafter.is_stale, sweeps: sweeps(&origins) })
}

fn sweeps(origins: &[OriginCommit]) -> bool {
    origins.iter().any(|origin| origin.obsolete_through.is_some() && origin.part.is_none())
}

pub(super) struct Drafter<'a> {
    pub cache: &'a mut TableCache,
    pub table: &'a Table,
    state: &'a TableState,
    owners: Owners,
    pub revision: Revision,
    is_stale: bool,
}

impl Drafter<'_> {
    /// Removes an origin's obsolete files, and returns the rows that it deletes in the others.
    async fn remove_rows(
        &mut self,
        origin: &OriginCommit<'_>,
        manifests: &[ManifestFile],
        live: &[ListedFile],
    ) -> Result<Positions> {
        // A row with no key that the sweep takes must not also be the one that a later change removes.
        let mut positions = match origin.obsolete_through.zip(origin.part.as_ref()) {
            Some((sequence, sweep)) => self.sweep_part(origin, manifests, live, sequence, sweep).await?,
            None => Positions::new(),
        };
        let removed = self.resolve(origin, live, &positions, &origin.pending.removals, ALL_REMOVALS).await?;
        unite(&mut positions, &removed);
        self.sweep(origin, live, &mut positions).await?;
        Ok(positions)
    }

    /// Finds the rows that an origin's removals within `rows_before` delete, apart from those that are `swept`.
    pub async fn resolve(
        &mut self,
        origin: &OriginCommit<'_>,
        live: &[ListedFile],
        swept: &Positions,
        removals: &Option<Removals>,
        rows_before: RangeInclusive<u64>,
    ) -> Result<Positions> {
        let Some(removals) = removals else {
            return Ok(Positions::new());
        };
        let TableCache { deletes, resolvers, folder, .. } = &mut *self.cache;
        deletes.load(self.table, live).await?;

        let resolver = Resolver::cached(resolvers.entry(origin.index), &origin.pending.identity, folder);
        let mut deleted = Cow::Borrowed(&deletes.positions);
        if !swept.is_empty() {
            unite(deleted.to_mut(), swept);
        }
        let candidates = origin.candidates(live, &self.owners);
        let rows = Rows { candidates: &candidates, deleted: &deleted, preferred: None };
        let found = resolver.resolve(self.table, rows, removals, rows_before).await?;
        // The rows of a rebuild may have values from before the DDL, until the re-snapshot replaces them.
        if found.unmatched > 0 && self.table.rebuild().is_none() {
            let changes = counted(found.unmatched, "change");
            tracing::warn!("Iceberg table {} had no equal old row for {changes}", self.table.id);
        }
        Ok(found.rows)
    }

    /// Finds the marked rows that a re-snapshot has read again. `copies` are the files of those that this commit marks.
    pub async fn resolve_found_again(
        &mut self,
        origin: &OriginCommit<'_>,
        live: &[ListedFile],
        copies: &[ListedFile],
    ) -> Result<Positions> {
        let TableCache { deletes, finders, folder, .. } = &mut *self.cache;
        if origin.pending.found_again.is_empty() {
            finders.remove(&origin.index);
            return Ok(Positions::new());
        }
        deletes.load(self.table, live).await?;

        let mut candidates = origin.candidates(live, &self.owners);
        candidates.extend(copies.iter().map(|file| Candidate { file, source: FileSource::Committed }));
        let mut found = Positions::new();
        for (index, FoundAgain { removals, identity }) in origin.pending.found_again.iter().enumerate() {
            let finder = Resolver::cached(finders.entry(origin.index).or_default().entry(index), identity, folder);
            let rows = Rows { candidates: &candidates, deleted: &deletes.positions, preferred: Some(&found) };
            found = finder.resolve(self.table, rows, removals, ALL_REMOVALS).await?.rows;
        }
        Ok(found)
    }

    /// Finds the live rows with this sequence number or a lower one that a sweep takes.
    pub async fn sweep_part(
        &mut self,
        origin: &OriginCommit<'_>,
        manifests: &[ManifestFile],
        live: &[ListedFile],
        sequence: i64,
        sweep: &Sweep,
    ) -> Result<Positions> {
        self.cache.deletes.load(self.table, live).await?;

        let is_old = |file: &ListedFile| self.owners.of(&file.path) == Some(origin.index) && file.sequence <= sequence;
        let files: Vec<&ListedFile> =
            live.iter().filter(|file| file.is_foreign_data() || (file.is_data() && is_old(file))).collect();
        let mut positions = part::find_rows(self.table, manifests, &files, sweep).await?;

        let doubtful: Vec<&ListedFile> =
            files.into_iter().filter(|file| !is_old(file) && positions.contains_key(&file.path)).collect();
        if !doubtful.is_empty() {
            let mut old_rows = self.old_rows_in_foreign_files(origin, &doubtful).await?;
            for file in doubtful {
                let old = old_rows.remove(&file.path).unwrap_or_default();
                positions.entry(file.path.clone()).and_modify(|rows| *rows &= old);
            }
        }
        positions.retain(|path, rows| {
            if let Some(deleted) = self.cache.deletes.positions.get(path) {
                *rows -= deleted;
            }
            !rows.is_empty()
        });
        Ok(positions)
    }

    /// Removes an origin's obsolete files, and adds its old rows in other engines' files to `positions`.
    async fn sweep(&mut self, origin: &OriginCommit<'_>, live: &[ListedFile], positions: &mut Positions) -> Result<()> {
        let Some(sequence) = origin.obsolete_through.filter(|_| origin.part.is_none()) else {
            return Ok(());
        };
        let obsolete = sweep::obsolete_entries(live, &self.owners, origin.index, sequence);
        let foreign = sweep::remaining_foreign_files(live, &obsolete);
        tracing::debug!(
            "sweeping {} files out of Iceberg table {}, which keeps {} files of other engines",
            obsolete.len(),
            self.table.id,
            foreign.len()
        );
        self.revision.removed.extend(obsolete);
        if foreign.is_empty() {
            return Ok(());
        }

        self.cache.deletes.load(self.table, live).await?;
        unite(positions, &self.old_rows_in_foreign_files(origin, &foreign).await?);
        Ok(())
    }

    /// Where the old rows cannot be told from the others, this finds none and makes the table stale.
    async fn old_rows_in_foreign_files(
        &mut self,
        origin: &OriginCommit<'_>,
        foreign: &[&ListedFile],
    ) -> Result<Positions> {
        let old_rows = match &self.state.first.resnapshot_keys {
            Some(files) if !self.state.is_merged() => {
                let written = WrittenKeys { files, identity: &origin.pending.identity };
                let deleted = &self.cache.deletes.positions;
                sweep::find_old_rows(self.table, foreign, deleted, written, &self.cache.folder).await?
            }
            _ => None,
        };
        self.is_stale |= old_rows.is_none();
        Ok(old_rows.unwrap_or_default())
    }

    fn edit_properties(&self, origins: &[OriginCommit], marker: &Marker) -> Result<TableMetadataBuilder> {
        let mut set = HashMap::from([(properties::MARKER.to_owned(), marker.encode())]);
        let mut unset = Vec::new();
        for origin in origins {
            let name = properties::resnapshot_after(origin.label.as_deref());
            if let Some(sequence) = origin.resnapshot_after {
                set.insert(name, sequence.to_string());
            } else {
                unset.push(name);
            }
        }

        if self.is_stale {
            set.insert(properties::STALE.to_owned(), "true".to_owned());
        } else {
            unset.push(properties::STALE.to_owned());
        }
        if !self.revision.is_empty() {
            set.insert(properties::LAST_CHANGE.to_owned(), self.table.metadata().next_sequence_number().to_string());
        }
        let sweeps_all =
            |origin: &OriginCommit| origin.obsolete_through.is_some() && origin.pending.effects.part.is_none();
        if (sweeps(origins) || origins.iter().any(sweeps_all)) && !self.state.is_resnapshotting() {
            hourly_tags::resume_tags(self.table, &mut set);
        }

        unset.retain(|name| self.table.has_property(name));
        let edit = self.table.edit().remove_properties(&unset).or_code(Code::Internal)?;
        edit.set_properties(set).or_code(Code::Internal)
    }
}
