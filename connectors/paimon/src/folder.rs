//! One table's folder in a filesystem catalog. Every call blocks.

use std::collections::BTreeMap;
use std::fmt;

use pipeline_api::{Code, Error, Marker, Result, TableId};
use pipeline_storage::Location;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::format::manifest::{Entry, Manifest};
use crate::format::{PartitionFolders, Schema, Snapshot, damaged};

const SCHEMA_PREFIX: &str = "schema-";
const SNAPSHOT_PREFIX: &str = "snapshot-";
/// This file has the id of a recent snapshot, which spares readers a listing.
const LATEST: &str = "LATEST";

#[derive(Clone)]
pub struct TableFolder(Location);

/// The parts of an id before the table's name make its database.
pub fn database_of(id: &TableId) -> String {
    if id.namespace().is_empty() { "default".to_owned() } else { id.namespace().join("_") }
}

/// Why a table cannot have this id, if it cannot.
pub fn check_name(id: &TableId) -> Option<&'static str> {
    let database = database_of(id);
    let is_unfit = |name: &str| name.starts_with('.') || name.contains(|c: char| c.is_control() || "/\\$".contains(c));
    if is_unfit(&database) || is_unfit(id.name()) {
        Some("a name in Paimon cannot start with a dot, or have a slash, a `$` or a control character")
    } else {
        (database == "sys").then_some("Paimon keeps the database `sys` for itself")
    }
}

impl TableFolder {
    pub fn new(warehouse: &Location, id: &TableId) -> Self {
        Self(warehouse.join(&format!("{}.db", database_of(id))).join(id.name()))
    }

    pub fn is_local(&self) -> bool {
        self.0.local().is_some()
    }

    /// `None` if there is no such table.
    pub fn schema(&self) -> Result<Option<Schema>> {
        let folder = self.0.join("schema");
        let Some(id) = highest_number(&folder, SCHEMA_PREFIX)? else { return Ok(None) };
        read_json(&folder.join(&format!("{SCHEMA_PREFIX}{id}")))
    }

    pub fn create_schema(&self, schema: &Schema) -> Result<()> {
        let file = self.0.join("schema").join(&format!("{SCHEMA_PREFIX}{}", schema.id));
        if file.create(&serde_json::to_vec_pretty(schema)?)? {
            Ok(())
        } else {
            Err(Error::new(Code::Conflict, format!("someone else has just written {file}")))
        }
    }

    fn snapshot_file(&self, id: i64) -> Location {
        self.0.join("snapshot").join(&format!("{SNAPSHOT_PREFIX}{id}"))
    }

    /// `None` if it has expired, or is yet to come.
    pub fn snapshot(&self, id: i64) -> Result<Option<Snapshot>> {
        read_json(&self.snapshot_file(id))
    }

    pub fn latest_snapshot(&self) -> Result<Option<Snapshot>> {
        let folder = self.0.join("snapshot");
        let hint =
            folder.join(LATEST).read()?.and_then(|text| String::from_utf8(text).ok()?.trim().parse::<i64>().ok());
        // Snapshots expire from the oldest on, so one that is there and has no successor is the latest.
        if let Some(id) = hint
            && self.snapshot(id + 1)?.is_none()
            && let Some(snapshot) = self.snapshot(id)?
        {
            return Ok(Some(snapshot));
        }
        let Some(id) = highest_number(&folder, SNAPSHOT_PREFIX)? else { return Ok(None) };
        let expired =
            || Error::new(Code::Conflict, format!("snapshot {id} of {self} has been removed while it was read"));
        self.snapshot(id)?.map(Some).ok_or_else(expired)
    }

    /// Returns `false` if another commit has taken its id.
    pub fn create_snapshot(&self, snapshot: &Snapshot) -> Result<bool> {
        let is_created = self.snapshot_file(snapshot.id).create(&serde_json::to_vec_pretty(snapshot)?)?;
        if is_created
            && let Err(error) = self.0.join("snapshot").join(LATEST).replace(snapshot.id.to_string().as_bytes())
        {
            tracing::debug!("readers must list the snapshots: {error}");
        }
        Ok(is_created)
    }

    /// Paimon neither reads nor cleans this folder.
    fn marker_file(&self, which: MarkerFile) -> Location {
        self.0.join("pipeline").join(match which {
            MarkerFile::Committed => "marker",
            MarkerFile::Confirmed => "confirmed",
        })
    }

    /// The marker of a recent commit. Unlike the one in its snapshot, it never expires.
    pub fn marker(&self, which: MarkerFile) -> Result<Option<Marker>> {
        // A loss of power may leave the file empty.
        let bytes = self.marker_file(which).read()?.filter(|bytes| !bytes.is_empty());
        bytes.map(|bytes| Marker::decode(&bytes)).transpose()
    }

    pub fn set_marker(&self, which: MarkerFile, marker: &Marker) -> Result<()> {
        let file = self.marker_file(which);
        match file.replace(marker.encode().as_bytes()) {
            // Only `create` makes a local file's folder.
            Err(_) if file.create(marker.encode().as_bytes())? => Ok(()),
            outcome => outcome,
        }
    }

    fn manifest_file(&self, name: &str) -> Location {
        self.0.join("manifest").join(name)
    }

    fn read_avro<T>(&self, name: &str, parse: fn(&[u8]) -> apache_avro::AvroResult<T>) -> Result<T> {
        let file = self.manifest_file(name);
        let bytes = file.read()?.ok_or_else(|| damaged(&file, "it is missing"))?;
        parse(&bytes).map_err(|cause| damaged(&file, cause))
    }

    /// Returns the file's name and its size.
    fn create_avro(&self, prefix: &str, bytes: apache_avro::AvroResult<Vec<u8>>) -> Result<(String, usize)> {
        let bytes = bytes.map_err(|cause| Error::new(Code::Internal, format!("cannot write a manifest: {cause}")))?;
        let name = format!("{prefix}-{}-0", Uuid::new_v4());
        self.manifest_file(&name).create(&bytes)?;
        Ok((name, bytes.len()))
    }

    pub fn create_manifest(&self, entries: &[Entry], schema_id: i64) -> Result<Manifest> {
        let (name, bytes) = self.create_avro("manifest", Entry::write_all(entries))?;
        Ok(Manifest::new(&name, bytes, entries, schema_id))
    }

    /// Returns its name.
    pub fn create_list(&self, manifests: &[Manifest]) -> Result<String> {
        Ok(self.create_avro("manifest-list", Manifest::write_all(manifests))?.0)
    }

    /// Removes a manifest or a list that no snapshot names.
    pub fn remove_manifest(&self, name: &str) -> Result<()> {
        self.manifest_file(name).remove()
    }

    /// All of a snapshot's manifests, oldest first.
    pub fn manifests(&self, snapshot: Option<&Snapshot>) -> Result<Vec<Manifest>> {
        let Some(snapshot) = snapshot else { return Ok(Vec::new()) };
        let mut manifests = self.read_avro(&snapshot.base_manifest_list, Manifest::read_all)?;
        manifests.extend(self.read_avro(&snapshot.delta_manifest_list, Manifest::read_all)?);
        Ok(manifests)
    }

    pub fn live_files(&self, snapshot: Option<&Snapshot>) -> Result<Vec<Entry>> {
        let mut live = BTreeMap::new();
        for manifest in self.manifests(snapshot)? {
            for entry in self.read_avro(manifest.name(), Entry::read_all)? {
                let identity = (entry.name().to_owned(), entry.level());
                if entry.is_added() {
                    live.insert(identity, entry);
                } else {
                    live.remove(&identity);
                }
            }
        }
        Ok(live.into_values().collect())
    }

    pub fn data_file(&self, partitions: &PartitionFolders, entry: &Entry) -> Result<Location> {
        let partition =
            partitions.names(entry.partition())?.iter().fold(self.0.clone(), |parent, name| parent.join(name));
        Ok(partition.join(&format!("bucket-{}", entry.bucket())).join(entry.name()))
    }
}

#[derive(Clone, Copy)]
pub enum MarkerFile {
    /// It is written right after a commit, whose snapshot another writer may yet replace.
    Committed,
    /// It is written once that can no longer happen.
    Confirmed,
}

impl fmt::Display for TableFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn highest_number(folder: &Location, prefix: &str) -> Result<Option<i64>> {
    Ok(folder.list()?.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).max())
}

fn read_json<T: DeserializeOwned>(file: &Location) -> Result<Option<T>> {
    file.read()?.map(|bytes| serde_json::from_slice(&bytes).map_err(|cause| damaged(file, cause))).transpose()
}
