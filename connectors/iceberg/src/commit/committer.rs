//! Commits a checkpoint to one table.
//!
//! **Invariant.** The marker changes in the same swap as the rows. Each attempt loads the table anew and looks at the
//! marker first, so a commit can be repeated any number of times, by any run, and takes effect once.
//!
//! **Crashes.** Before the swap, the files that an attempt wrote are left unused. No file that a checkpoint names is
//! deleted until the swap is known to have happened.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use iceberg::spec::{
    DataFile, FormatVersion, MAIN_BRANCH, ManifestFile, TableMetadata, TableMetadataBuilder,
    deserialize_data_file_from_json, read_data_files_from_avro,
};
use pipeline_api::{Error, Marker, Result};
use roaring::RoaringTreemap;

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::deletes::{self, Deletes, Positions};
use crate::identity::{self, LAST_CHANGE_PROPERTY};
use crate::listing::{ListedFile, Listing};
use crate::resolve::Resolver;
use crate::snapshot::{self, Revision};
use crate::state::{Pending, TableState};
use crate::upkeep::hourly;
use crate::{OrFatal, files, listing};

/// While a share is copied again, the sequence number of the last commit before that began. Its tag follows, if it has one.
const RECOPY_PROPERTY: &str = "pipeline.recopy-after";
const ATTEMPTS: usize = 10;

/// Set when rows that should go cannot be told from others in another engine's files. A new copy then starts from no rows.
pub const STALE_PROPERTY: &str = "pipeline.stale";

async fn is_intact(table: &Table, path: &str, bytes: u64) -> Result<bool> {
    let file = table.inner.file_io().new_input(path).or_fatal()?;
    Ok(file.exists().await.or_fatal()? && file.metadata().await.or_fatal()?.size == bytes)
}

/// A file of the pending commit that is gone or cut short. Another program may have taken it for an orphan. And removals
/// are deleted once their commit is done, so it cannot be done again on a table that has been restored.
async fn find_lost_file(table: &Table, state: &TableState) -> Result<Option<String>> {
    let mut files = Vec::new();
    for (_, pending) in state.pending() {
        let added = added_files(table.metadata(), pending)?;
        files.extend(added.iter().map(|file| (file.file_path().to_owned(), file.file_size_in_bytes())));
        files.extend(pending.removals.iter().map(|removals| (removals.path.clone(), removals.bytes)));
    }
    for (path, bytes) in files {
        if !is_intact(table, &path, bytes).await? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

pub fn recopy_property(tag: Option<&str>) -> String {
    tag.map_or(RECOPY_PROPERTY.to_owned(), |tag| format!("{RECOPY_PROPERTY}.{tag}"))
}

/// Whoever changes the table holds this.
pub struct Committer {
    pub catalog: Arc<dyn Catalog>,
    cache: PathBuf,
    pub listing: Listing,
    pub deletes: Deletes,
    /// The table's sequence number after its last commit here, and when upkeep was last asked for.
    pub sequence: i64,
    pub tended_at: i64,
    /// The table has the [`STALE_PROPERTY`], as of its last commit here.
    pub is_stale: bool,
    /// The pending commit is an earlier session's, so its files have been lying about.
    pub is_recovering: bool,
    /// By share.
    resolvers: HashMap<usize, Resolver>,
}

/// Why the table is not as a checkpoint expects.
pub enum Mismatch {
    /// Someone has changed it on purpose, so only they can say what is to happen.
    Changed(String),
    /// Its rows are wrong through an accident, and a new copy puts that right.
    Damaged(String),
    /// The catalog will not drop it and keep its files.
    Undroppable(String),
}

impl Mismatch {
    pub fn cause(&self) -> &str {
        let (Self::Changed(cause) | Self::Damaged(cause) | Self::Undroppable(cause)) = self;
        cause
    }

    pub fn stale() -> Self {
        Self::Damaged(
            "another engine has rewritten it, so rows that are gone cannot be told from the others".to_owned(),
        )
    }

    pub fn rolled_back() -> Self {
        Self::Changed("it has been rolled back, and lacks changes that were delivered".to_owned())
    }
}

/// Tells which share a file belongs to.
struct Owners(HashMap<String, usize>);

impl Owners {
    /// `None` for a file that another engine wrote in a merged table, which may hold rows of any.
    fn of(&self, path: &str) -> Option<usize> {
        let tagged = files::tag(path).and_then(|tag| self.0.get(tag)).copied();
        tagged.or((self.0.is_empty() || files::is_own(path)).then_some(0))
    }
}

/// One share's part of an attempt.
struct Work<'a> {
    share: usize,
    tag: Option<String>,
    pending: &'a Pending,
    added: Vec<ListedFile>,
    /// Its files with this sequence number or a lower one go.
    obsolete: Option<i64>,
}

impl Committer {
    pub fn new(catalog: Arc<dyn Catalog>, cache: PathBuf) -> Self {
        Self {
            catalog,
            cache,
            listing: Listing::default(),
            deletes: Deletes::default(),
            sequence: 0,
            tended_at: 0,
            is_stale: false,
            is_recovering: true,
            resolvers: HashMap::new(),
        }
    }

    /// Brings the table to `state`, whether or not an earlier run has done so.
    pub async fn commit(&mut self, state: &TableState) -> Result<Result<(), Mismatch>> {
        for _ in 0..ATTEMPTS {
            let Some((table, found)) = self.load(state).await? else {
                return Ok(if state.drops() {
                    Ok(())
                } else {
                    Err(Mismatch::Changed("it has been dropped or replaced".to_owned()))
                });
            };
            self.is_stale = table.property(STALE_PROPERTY).is_some();
            match self.advance(&table, found, state).await {
                Ok(Ok(true)) => {
                    for removals in state.spent_removals() {
                        files::discard(table.inner.file_io(), &removals.path).await;
                    }
                    return Ok(Ok(()));
                }
                Ok(Ok(false)) => {}
                // Only the reply was lost; or an owner that has just been replaced has finished this very commit.
                _ if self.load(state).await.is_ok_and(|now| now.is_some_and(|(_, now)| now != found)) => {}
                failed => return failed.map(|outcome| outcome.map(drop)),
            }
        }
        Err(Error::transient(format!("another writer committed first, {ATTEMPTS} times in a row")))
    }

    /// With the checkpoint in its marker.
    async fn load(&self, state: &TableState) -> Result<Option<(Table, u64)>> {
        let table = self.catalog.load(&state.table).await?.filter(|table| table.metadata().uuid() == state.uuid);
        table.map(|table| table.marker().map(|marker| (table, marker.checkpoint))).transpose()
    }

    /// Returns whether the table is now as `state` says.
    async fn advance(&mut self, table: &Table, found: u64, state: &TableState) -> Result<Result<bool, Mismatch>> {
        let expected = state.next_marker().map_or(state.checkpoint, |marker| marker.checkpoint);
        if state.drops() {
            return Ok(self.catalog.drop_table(table).await?.map(|()| true));
        }
        if found != expected && !state.has_rows_of(found) {
            return Ok(Err(Mismatch::Changed(format!(
                "it holds checkpoint {found}, and the state expects {expected}"
            ))));
        }
        if identity::is_rolled_back(table)? {
            return Ok(Err(Mismatch::rolled_back()));
        }
        let Some(marker) = state.next_marker().filter(|_| found != expected) else { return Ok(Ok(true)) };
        if self.is_recovering
            && let Some(path) = find_lost_file(table, state).await?
        {
            return Ok(Err(Mismatch::Damaged(format!("{path} has been lost before it was committed"))));
        }
        self.attempt(table, state, marker).await.map(Ok)
    }

    /// Returns `false` if another writer came first.
    async fn attempt(&mut self, table: &Table, state: &TableState, marker: &Marker) -> Result<bool> {
        let metadata = table.metadata();
        if metadata.format_version() == FormatVersion::V1 {
            return Err(Error::fatal("it has format version 1, which has no deletes"));
        }
        let mut properties = HashMap::from([(MARKER_PROPERTY.to_owned(), marker.encode())]);
        let mut ended = Vec::new();
        let mut works = Vec::new();
        let mut revision = Revision::default();
        for (share, pending) in state.pending() {
            let tag = state.tag(share);
            let effects = pending.effects;
            let property = recopy_property(tag.as_deref());
            let recopy_after = match effects.starts_recopy {
                true => Some(metadata.last_sequence_number()),
                false if effects.empties => None,
                false => table.property(&property).and_then(|sequence| sequence.parse().ok()),
            };
            match recopy_after
                .filter(|_| !effects.ends_recopy && state.shares().nth(share).is_some_and(|share| share.is_recopied))
            {
                Some(sequence) => drop(properties.insert(property, sequence.to_string())),
                None => ended.push(property),
            }
            let obsolete = if effects.truncates || effects.empties {
                Some(i64::MAX)
            } else {
                recopy_after.filter(|_| effects.ends_recopy)
            };
            let files = added_files(metadata, pending)?;
            let added = files.iter().map(|file| ListedFile::new(file, pending.spec, 0, &pending.identity)).collect();
            revision.add(files.into_iter().map(|file| (pending.spec, file)));
            works.push(Work { share, tag, pending, added, obsolete });
        }

        let owners = Owners((1..=state.others.len()).filter_map(|share| Some((state.tag(share)?, share))).collect());
        let manifests = listing::manifests(table).await?;
        let mut live = Vec::new();
        let mut shares = Vec::new();
        let empties = works.iter().any(|work| work.pending.effects.empties);
        let mut is_stale = self.is_stale && !empties;
        for work in works.iter().filter(|work| work.pending.removals.is_some() || work.obsolete.is_some()) {
            live = self.listing.live_files(table, &manifests, Some(&work.pending.identity)).await?;
            if empties {
                revision.removed.extend(live.drain(..).map(|file| file.id()));
            }
            let obsolete = obsolete_files(&live, &owners, work);
            let mut positions = self.resolve(table, &live, &owners, work).await?;
            let is_foreign =
                |file: &&ListedFile| file.is_data() && !files::is_own(&file.path) && !obsolete.contains(&file.path);
            let foreign: Vec<ListedFile> = live.iter().filter(is_foreign).cloned().collect();
            if work.obsolete.is_some() && !foreign.is_empty() {
                self.deletes.load(table, &live).await?;
                match self.find_uncopied_rows(table, state, work, foreign).await? {
                    Some(uncopied) => deletes::unite(&mut positions, &uncopied),
                    None => is_stale = true,
                }
            }
            revision.removed.extend(obsolete);
            shares.push((work.tag.clone(), positions));
        }
        live.extend(works.iter().flat_map(|work| work.added.iter().cloned()));
        self.deletes.write(table, &live, shares, &mut revision).await?;
        if is_stale {
            properties.insert(STALE_PROPERTY.to_owned(), "true".to_owned());
        } else {
            ended.push(STALE_PROPERTY.to_owned());
        }
        if !revision.added.is_empty() || !revision.removed.is_empty() {
            properties.insert(LAST_CHANGE_PROPERTY.to_owned(), metadata.next_sequence_number().to_string());
        }
        if works.iter().any(|work| work.obsolete.is_some()) && state.shares().all(|share| !share.is_recopied) {
            properties.extend(hourly::resume_tags(table));
        }
        ended.retain(|property| table.property(property).is_some());
        let edit =
            table.edit().remove_properties(&ended).and_then(|edit| edit.set_properties(properties)).or_fatal()?;
        let is_swapped = self.publish(table, manifests, &revision, Some(marker.checkpoint), edit).await?;
        self.is_stale = is_stale;
        if works.iter().any(|work| work.obsolete.is_some()) {
            self.deletes = Deletes::default();
        }
        Ok(is_swapped)
    }

    /// Commits a revision together with `edit`. Returns `false` if another writer came first.
    pub async fn publish(
        &mut self,
        table: &Table,
        manifests: Vec<ManifestFile>,
        revision: &Revision,
        checkpoint: Option<u64>,
        mut edit: TableMetadataBuilder,
    ) -> Result<bool> {
        if let Some(snapshot) = snapshot::write(table, manifests, &self.listing, revision, checkpoint).await? {
            self.sequence = snapshot.sequence_number();
            edit = edit.set_branch_snapshot(snapshot, MAIN_BRANCH).or_fatal()?;
        }
        let is_swapped = self.catalog.swap(table, edit).await?;
        if is_swapped {
            self.deletes.committed(revision);
        }
        Ok(is_swapped)
    }

    /// The live rows of another engine's files whose keys the copy that ends here has not written. `None` if that is not known.
    async fn find_uncopied_rows(
        &mut self,
        table: &Table,
        state: &TableState,
        work: &Work<'_>,
        foreign: Vec<ListedFile>,
    ) -> Result<Option<Positions>> {
        let Some(recopied_keys) = state.first.recopied_keys.as_ref().filter(|_| state.others.is_empty()) else {
            return Ok(None);
        };
        let mut resolver = Resolver::new(work.pending.identity.clone(), self.cache.clone());
        let mut kept = self.deletes.positions.clone();
        for removals in recopied_keys {
            if !is_intact(table, &removals.path, removals.bytes).await? {
                return Ok(None);
            }
            let written = resolver.resolve(table, (foreign.clone(), &kept), &[], removals, false).await?;
            deletes::unite(&mut kept, &written);
        }
        let mut uncopied = Positions::new();
        for file in foreign {
            let mut rows = RoaringTreemap::new();
            rows.insert_range(0..file.rows);
            rows -= kept.remove(&file.path).unwrap_or_default();
            if !rows.is_empty() {
                uncopied.insert(file.path, rows);
            }
        }
        Ok(Some(uncopied))
    }

    /// The rows that a share's removals delete.
    async fn resolve(
        &mut self,
        table: &Table,
        live: &[ListedFile],
        owners: &Owners,
        work: &Work<'_>,
    ) -> Result<Positions> {
        let Work { share, pending, added, obsolete, .. } = work;
        let Some(removals) = &pending.removals else { return Ok(Positions::new()) };
        self.deletes.load(table, live).await?;
        let is_candidate = |file: &&ListedFile| {
            file.is_data()
                && owners.of(&file.path).is_none_or(|owner| owner == *share && Some(file.sequence) > *obsolete)
        };
        self.resolvers.retain(|other, resolver| other != share || resolver.identity == pending.identity);
        let resolver =
            self.resolvers.entry(*share).or_insert_with(|| Resolver::new(pending.identity.clone(), self.cache.clone()));
        resolver
            .resolve(
                table,
                (live.iter().filter(is_candidate).cloned().collect(), &self.deletes.positions),
                added,
                removals,
                !owners.0.is_empty(),
            )
            .await
    }
}

/// The entries that a TRUNCATE or the end of a copy takes out of a share. A deletion vector goes with its data file.
fn obsolete_files(live: &[ListedFile], owners: &Owners, work: &Work) -> HashSet<String> {
    let is_obsolete = |file: &&ListedFile| {
        file.vector.is_none() && owners.of(&file.path) == Some(work.share) && Some(file.sequence) <= work.obsolete
    };
    let mut gone: HashSet<String> = live.iter().filter(is_obsolete).map(ListedFile::id).collect();
    let vectors = live.iter().filter(|file| file.vector.as_ref().is_some_and(|(path, _)| gone.contains(path)));
    gone.extend(vectors.map(ListedFile::id).collect::<Vec<_>>());
    if work.obsolete.is_some()
        && live.iter().any(|file| file.is_data() && !files::is_own(&file.path) && !gone.contains(&file.path))
    {
        // They may hold what the share has deleted in such a file.
        live.iter().filter(|file| !file.is_data() && file.vector.is_none()).for_each(|file| {
            gone.remove(&file.path);
        });
    }
    gone
}

fn added_files(metadata: &TableMetadata, pending: &Pending) -> Result<Vec<DataFile>> {
    let schema = metadata.current_schema();
    let spec = crate::snapshot::spec(metadata, pending.spec)?;
    if let Some(encoded) = &pending.partitioned_files {
        let partition = crate::avro_names::safe_spec(spec)?.partition_type(schema).or_fatal()?;
        let avro = BASE64_STANDARD.decode(encoded).or_fatal()?;
        return read_data_files_from_avro(&mut &avro[..], schema, pending.spec, &partition, FormatVersion::V2)
            .or_fatal();
    }
    let partition = spec.partition_type(schema).or_fatal()?;
    pending
        .files
        .iter()
        .map(|file| deserialize_data_file_from_json(file, pending.spec, &partition, schema).or_fatal())
        .collect()
}
