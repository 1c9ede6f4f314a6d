//! Commits a checkpoint to one table.
//!
//! **Invariant.** The marker changes in the same swap as the rows. Each attempt loads the table anew and looks at the
//! marker first, so a commit can be repeated any number of times, by any run, and takes effect once.
//!
//! **Crashes.** Before the swap, the files that an attempt wrote are left unused. No file that a checkpoint names is
//! deleted until the swap is known to have happened.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, MAIN_BRANCH, ManifestContentType, ManifestFile, TableMetadata,
    deserialize_data_file_from_json,
};
use pipeline_api::{Error, Marker, Result};

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::listing::{ListedFile, Listing};
use crate::resolve::{self, Positions, Resolver};
use crate::snapshot::SnapshotWriter;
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

pub struct Committer {
    catalog: Arc<Catalog>,
    cache: PathBuf,
    listing: Listing,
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
    added: Vec<DataFile>,
    /// Its files with this sequence number or a lower one go.
    obsolete: Option<i64>,
}

impl Committer {
    pub fn new(catalog: Arc<Catalog>, cache: PathBuf) -> Self {
        Self { catalog, cache, listing: Listing::default(), resolvers: HashMap::new() }
    }

    /// Brings the table to `state`, whether or not an earlier run has done so.
    pub async fn commit(&mut self, state: &TableState) -> Result<Result<(), Mismatch>> {
        let (expected, drops) =
            (state.next_marker().map_or(state.checkpoint, |marker| marker.checkpoint), state.drops());
        for _ in 0..ATTEMPTS {
            let Some(table) =
                self.catalog.load(&state.table).await?.filter(|table| table.metadata().uuid() == state.uuid)
            else {
                return Ok(if drops { Ok(()) } else { Err(Mismatch("it has been dropped or replaced".to_owned())) });
            };
            let found = Marker::decode(table.property(MARKER_PROPERTY).unwrap_or_default().as_bytes())?.checkpoint;
            let is_done = match state.next_marker() {
                _ if drops => self.catalog.drop_table(&state.table).await.map(|()| true)?,
                _ if found == expected => true,
                Some(marker) if found == state.checkpoint && can_repeat(&table, state).await? => {
                    self.attempt(&table, state, marker).await?
                }
                _ => {
                    return Ok(Err(Mismatch(format!("it holds checkpoint {found}, and the state expects {expected}"))));
                }
            };
            if is_done {
                for removals in state.pending().filter_map(|(_, pending)| pending.removals.as_ref()).collect::<Vec<_>>()
                {
                    files::discard(table.inner.file_io(), &removals.path).await;
                }
                return Ok(Ok(()));
            }
        }
        Err(Error::transient(format!("another writer committed first, {ATTEMPTS} times in a row")))
    }

    /// Returns `false` if another writer came first.
    async fn attempt(&mut self, table: &Table, state: &TableState, marker: &Marker) -> Result<bool> {
        let metadata = table.metadata();
        if metadata.format_version() != FormatVersion::V2 {
            return Err(Error::fatal("it has been given another format version, which this release cannot write"));
        }
        let (mut properties, mut ended) = (HashMap::from([(MARKER_PROPERTY.to_owned(), marker.encode())]), Vec::new());
        let mut works = Vec::new();
        for (share, pending) in state.pending() {
            let (tag, effects) = (state.tag(share), pending.effects);
            let property = tag.as_ref().map_or(RECOPY_PROPERTY.to_owned(), |tag| format!("{RECOPY_PROPERTY}.{tag}"));
            let recopy_after = match effects.starts_recopy {
                true => Some(metadata.last_sequence_number()),
                false => table.property(&property).and_then(|sequence| sequence.parse().ok()),
            };
            match recopy_after.filter(|_| !effects.ends_recopy) {
                Some(sequence) => drop(properties.insert(property, sequence.to_string())),
                None => ended.push(property),
            }
            let obsolete =
                if effects.truncates { Some(i64::MAX) } else { recopy_after.filter(|_| effects.ends_recopy) };
            works.push(Work { share, tag, pending, added: added_files(metadata, pending)?, obsolete });
        }
        let mut edit =
            table.edit().remove_properties(&ended).and_then(|edit| edit.set_properties(properties)).or_fatal()?;

        let owners = Owners((1..=state.others.len()).filter_map(|share| Some((state.tag(share)?, share))).collect());
        let manifests = listing::manifests(table).await?;
        let (mut additions, mut deletions, mut resolved) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for work in &works {
            let (positions, deletes) = self.resolve(table, &manifests, &owners, work).await?;
            additions.entry(work.pending.spec).or_default().extend(work.added.iter().cloned());
            resolved.push((
                work.share,
                deletes.iter().map(|(_, file)| file.file_path().to_owned()).collect::<Vec<_>>(),
                positions,
            ));
            deletes.into_iter().for_each(|(spec, file)| deletions.entry(spec).or_default().push(file));
        }
        let mut snapshot = SnapshotWriter::new(table);
        for (content, files) in [(ManifestContentType::Data, additions), (ManifestContentType::Deletes, deletions)] {
            for (spec, files) in files {
                snapshot.add(content, spec, files).await?;
            }
        }
        let obsolete: HashMap<usize, i64> =
            works.iter().filter_map(|work| Some((work.share, work.obsolete?))).collect();
        let is_obsolete =
            |path: &str, sequence: i64| owners.of(path).and_then(|share| obsolete.get(&share)) >= Some(&sequence);
        for manifest in manifests {
            snapshot.carry_over(manifest, obsolete.values().copied().max(), &is_obsolete).await?;
        }
        if let Some(snapshot) = snapshot.finish(marker.checkpoint).await? {
            edit = edit.set_branch_snapshot(snapshot, MAIN_BRANCH).or_fatal()?;
        }
        let is_swapped = self.catalog.swap(table, edit).await?;
        for (share, paths, positions) in resolved.into_iter().filter(|_| is_swapped) {
            if let Some(resolver) = self.resolvers.get_mut(&share) {
                resolver.committed(paths, positions);
            }
        }
        Ok(is_swapped)
    }

    /// The rows that a share's removals delete, and the files that say so, each with its partition spec.
    async fn resolve(
        &mut self,
        table: &Table,
        manifests: &[ManifestFile],
        owners: &Owners,
        work: &Work<'_>,
    ) -> Result<(Positions, Vec<(i32, DataFile)>)> {
        let Work { share, tag, pending, added, obsolete } = work;
        if pending.removals.is_none() && obsolete.is_none() {
            return Ok(Default::default());
        }
        let mut live = self.listing.live_files(table, manifests, &pending.identity).await?;
        live.retain(|file| {
            owners.of(&file.path).is_none_or(|owner| owner == *share && Some(file.sequence) > *obsolete)
        });
        if obsolete.is_some()
            && live.iter().any(|file| file.content == DataContentType::Data && !files::is_own(&file.path))
        {
            let (id, again) =
                (&table.id, if owners.0.is_empty() { "Resnapshot it once more" } else { "Drop it, and resnapshot it" });
            tracing::warn!(
                "another engine rewrote {id} while it was copied again or since it was merged, so deleted rows may remain. {again}"
            );
        }
        let Some(removals) = &pending.removals else { return Ok(Default::default()) };
        self.resolvers.retain(|other, resolver| other != share || resolver.identity == pending.identity);
        let resolver =
            self.resolvers.entry(*share).or_insert_with(|| Resolver::new(pending.identity.clone(), self.cache.clone()));
        let added: Vec<_> =
            added.iter().map(|file| ListedFile::new(file, pending.spec, 0, &pending.identity)).collect();
        let positions = resolver.resolve(table, &live, &added, removals).await?;
        let deletes = resolve::write_positions(table, tag.as_deref(), &[live, added].concat(), &positions).await?;
        Ok((positions, deletes))
    }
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
