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

use iceberg::spec::{
    DataFile, FormatVersion, MAIN_BRANCH, ManifestFile, TableMetadata, TableMetadataBuilder,
    deserialize_data_file_from_json,
};
use pipeline_api::{Error, Marker, Result};

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::deletes::{Deletes, Positions};
use crate::listing::{ListedFile, Listing};
use crate::resolve::Resolver;
use crate::snapshot::{self, Revision};
use crate::state::{Pending, TableState};
use crate::{OrFatal, files, listing};

/// While a share is copied again, the sequence number of the last commit before that began. Its tag follows, if it has one.
const RECOPY_PROPERTY: &str = "pipeline.recopy-after";
const ATTEMPTS: usize = 10;

/// Its removals are deleted once it is done, so it cannot be done again on a table that has been restored.
async fn can_repeat(table: &Table, state: &TableState) -> Result<bool> {
    for removals in state.pending().filter_map(|(_, pending)| pending.removals.as_ref()).collect::<Vec<_>>() {
        if !table.inner.file_io().exists(&removals.path).await.or_fatal()? {
            return Ok(false);
        }
    }
    Ok(true)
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
    /// By share.
    resolvers: HashMap<usize, Resolver>,
}

/// Why the table is not as a checkpoint expects.
pub struct Mismatch(pub String);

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
                    Err(Mismatch("it has been dropped or replaced".to_owned()))
                });
            };
            match self.advance(&table, found, state).await {
                Ok(Ok(true)) => {
                    for removals in
                        state.pending().filter_map(|(_, pending)| pending.removals.as_ref()).collect::<Vec<_>>()
                    {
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
        Ok(Ok(match state.next_marker() {
            _ if state.drops() => self.catalog.drop_table(table).await.map(|()| true)?,
            _ if found == expected => true,
            None if state.has_rows_of(found) => true,
            Some(marker) if state.has_rows_of(found) && can_repeat(table, state).await? => {
                self.attempt(table, state, marker).await?
            }
            _ => return Ok(Err(Mismatch(format!("it holds checkpoint {found}, and the state expects {expected}")))),
        }))
    }

    /// Returns `false` if another writer came first.
    async fn attempt(&mut self, table: &Table, state: &TableState, marker: &Marker) -> Result<bool> {
        let metadata = table.metadata();
        if metadata.format_version() == FormatVersion::V1 {
            return Err(Error::fatal("it has format version 1, which has no deletes"));
        }
        let (mut properties, mut ended) = (HashMap::from([(MARKER_PROPERTY.to_owned(), marker.encode())]), Vec::new());
        let (mut works, mut revision) = (Vec::new(), Revision::default());
        for (share, pending) in state.pending() {
            let (tag, effects) = (state.tag(share), pending.effects);
            let property = recopy_property(tag.as_deref());
            let recopy_after = match effects.starts_recopy {
                true => Some(metadata.last_sequence_number()),
                false => table.property(&property).and_then(|sequence| sequence.parse().ok()),
            };
            match recopy_after
                .filter(|_| !effects.ends_recopy && state.shares().nth(share).is_some_and(|share| share.is_recopied))
            {
                Some(sequence) => drop(properties.insert(property, sequence.to_string())),
                None => ended.push(property),
            }
            let obsolete =
                if effects.truncates { Some(i64::MAX) } else { recopy_after.filter(|_| effects.ends_recopy) };
            let files = added_files(metadata, pending)?;
            let added = files.iter().map(|file| ListedFile::new(file, pending.spec, 0, &pending.identity)).collect();
            revision.add(files.into_iter().map(|file| (pending.spec, file)));
            works.push(Work { share, tag, pending, added, obsolete });
        }
        ended.retain(|property| table.property(property).is_some());
        let edit =
            table.edit().remove_properties(&ended).and_then(|edit| edit.set_properties(properties)).or_fatal()?;

        let owners = Owners((1..=state.others.len()).filter_map(|share| Some((state.tag(share)?, share))).collect());
        let (manifests, mut live, mut shares) = (listing::manifests(table).await?, Vec::new(), Vec::new());
        for work in works.iter().filter(|work| work.pending.removals.is_some() || work.obsolete.is_some()) {
            live = self.listing.live_files(table, &manifests, Some(&work.pending.identity)).await?;
            revision.removed.extend(obsolete_files(table, &live, &owners, work));
            shares.push((work.tag.clone(), self.resolve(table, &live, &owners, work).await?));
        }
        live.extend(works.iter().flat_map(|work| work.added.iter().cloned()));
        self.deletes.write(table, &live, shares, &mut revision).await?;
        let is_swapped = self.publish(table, manifests, &revision, Some(marker.checkpoint), edit).await?;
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
fn obsolete_files(table: &Table, live: &[ListedFile], owners: &Owners, work: &Work) -> HashSet<String> {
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
        let again = if owners.0.is_empty() { "Resnapshot it once more" } else { "Drop it, and resnapshot it" };
        tracing::warn!(
            "another engine rewrote {} while it was copied again or since it was merged, so deleted rows may remain. {again}",
            table.id
        );
    }
    gone
}

fn added_files(metadata: &TableMetadata, pending: &Pending) -> Result<Vec<DataFile>> {
    let schema = metadata.current_schema();
    let partition = crate::snapshot::spec(metadata, pending.spec)?.partition_type(schema).or_fatal()?;
    pending
        .files
        .iter()
        .map(|file| deserialize_data_file_from_json(file, pending.spec, &partition, schema).or_fatal())
        .collect()
}
