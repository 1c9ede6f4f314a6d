//! Commits a checkpoint to one table.
//!
//! **Invariant.** The marker changes in the same swap as the rows. Each attempt loads the table anew and looks at the
//! marker first, so a commit can be repeated any number of times, by any run, and takes effect once.
//!
//! **Crashes.** Before the swap, the files that an attempt wrote are left unused. No file that a checkpoint names is
//! deleted until the swap is known to have happened.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, MAIN_BRANCH, ManifestContentType, deserialize_data_file_from_json,
};
use pipeline_api::{Error, Marker, Result};

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::resolve::{self, Resolver};
use crate::snapshot::SnapshotWriter;
use crate::state::{Pending, TableState};
use crate::{OrFatal, files, listing};

/// While a table is copied again, the sequence number of the last commit before that began.
const RECOPY_PROPERTY: &str = "pipeline.recopy-after";
const ATTEMPTS: usize = 10;

/// Its removals are deleted once it is done, so it cannot be done again on a table that has been restored.
async fn can_repeat(table: &Table, pending: &Pending) -> Result<bool> {
    let Some(removals) = &pending.removals else { return Ok(true) };
    table.inner.file_io().exists(&removals.path).await.or_fatal()
}

pub struct Committer {
    catalog: Arc<Catalog>,
    cache: PathBuf,
    resolver: Option<Resolver>,
}

/// Why the table is not as a checkpoint expects.
pub struct Mismatch(pub String);

impl Committer {
    pub fn new(catalog: Arc<Catalog>, cache: PathBuf) -> Self {
        Self { catalog, cache, resolver: None }
    }

    /// Brings the table to `state`, whether or not an earlier run has done so.
    pub async fn commit(&mut self, state: &TableState) -> Result<Result<(), Mismatch>> {
        let expected = state.pending.as_ref().map_or(state.checkpoint, |pending| pending.marker.checkpoint);
        let drops = state.pending.as_ref().is_some_and(|pending| pending.effects.drops);
        for _ in 0..ATTEMPTS {
            let Some(table) =
                self.catalog.load(&state.table).await?.filter(|table| table.metadata().uuid() == state.uuid)
            else {
                return Ok(if drops { Ok(()) } else { Err(Mismatch("it has been dropped or replaced".to_owned())) });
            };
            let found = Marker::decode(table.property(MARKER_PROPERTY).unwrap_or_default().as_bytes())?.checkpoint;
            let is_done = match &state.pending {
                _ if drops => self.catalog.drop_table(&state.table).await.map(|()| true)?,
                _ if found == expected => true,
                Some(pending) if found == state.checkpoint && can_repeat(&table, pending).await? => {
                    self.attempt(&table, pending).await?
                }
                _ => {
                    return Ok(Err(Mismatch(format!("it holds checkpoint {found}, and the state expects {expected}"))));
                }
            };
            if is_done {
                if let Some(removals) = state.pending.as_ref().and_then(|pending| pending.removals.as_ref()) {
                    files::discard(table.inner.file_io(), &removals.path).await;
                }
                return Ok(Ok(()));
            }
        }
        Err(Error::transient(format!("another writer committed first, {ATTEMPTS} times in a row")))
    }

    /// Returns `false` if another writer came first.
    async fn attempt(&mut self, table: &Table, pending: &Pending) -> Result<bool> {
        let (metadata, effects) = (table.metadata(), pending.effects);
        if !metadata.default_partition_spec().is_unpartitioned() || metadata.format_version() != FormatVersion::V2 {
            return Err(Error::fatal(
                "it has been partitioned or given another format version, which this release cannot write",
            ));
        }
        let recopy_after = match effects.starts_recopy {
            true => Some(metadata.last_sequence_number()),
            false => table.property(RECOPY_PROPERTY).and_then(|sequence| sequence.parse().ok()),
        };
        let mut properties = HashMap::from([(MARKER_PROPERTY.to_owned(), pending.marker.encode())]);
        properties.extend(
            recopy_after
                .filter(|_| !effects.ends_recopy)
                .map(|sequence| (RECOPY_PROPERTY.to_owned(), sequence.to_string())),
        );
        let mut edit = table
            .edit()
            .remove_properties(&[RECOPY_PROPERTY.to_owned()])
            .and_then(|edit| edit.set_properties(properties))
            .or_fatal()?;

        let parse = |file: &String| {
            let (spec, partition) = (metadata.default_partition_spec_id(), metadata.default_partition_type());
            deserialize_data_file_from_json(file, spec, partition, metadata.current_schema()).or_fatal()
        };
        let added: Vec<DataFile> = pending.files.iter().map(parse).collect::<Result<_>>()?;
        // Files with this sequence number or a lower one go.
        let obsolete = if effects.truncates { Some(i64::MAX) } else { recopy_after.filter(|_| effects.ends_recopy) };

        let manifests = listing::manifests(table).await?;
        self.resolver.take_if(|resolver| resolver.identity != pending.identity);
        let resolver = self.resolver.get_or_insert_with(|| Resolver::new(pending.identity.clone(), self.cache.clone()));
        let mut positions = resolve::Positions::new();
        if pending.removals.is_some() || obsolete.is_some() {
            let mut live = resolver.live_files(table, &manifests).await?;
            live.retain(|file| Some(file.sequence) > obsolete);
            if obsolete.is_some()
                && live.iter().any(|file| file.content == DataContentType::Data && !files::is_own(&file.path))
            {
                let id = &table.id;
                tracing::warn!(
                    "another engine rewrote {id} while it was copied again, so deleted rows may remain. Resnapshot it once more"
                );
            }
            if let Some(removals) = &pending.removals {
                positions = resolver.resolve(table, live, &added, removals).await?;
            }
        }
        let deletes = resolve::write_positions(table, &positions).await?;

        let mut snapshot = SnapshotWriter::new(table);
        snapshot.add(ManifestContentType::Data, added).await?;
        snapshot.add(ManifestContentType::Deletes, deletes.iter().cloned().collect()).await?;
        for manifest in manifests {
            snapshot.carry_over(manifest, obsolete).await?;
        }
        if let Some(snapshot) = snapshot.finish().await? {
            edit = edit.set_branch_snapshot(snapshot, MAIN_BRANCH).or_fatal()?;
        }
        let is_swapped = self.catalog.swap(table, edit).await?;
        if let Some(deletes) = deletes.filter(|_| is_swapped) {
            resolver.committed(&deletes, positions);
        }
        Ok(is_swapped)
    }
}
