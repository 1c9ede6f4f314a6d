//! The names and places of a table's files.
//!
//! A catalog that owns its bucket, as SeaweedFS's does, takes only the kinds of name that Iceberg's own library writes. Each
//! of ours is of such a kind, and still tells which table it was written for.

use iceberg::io::{FileIO, FileWrite};
use parquet::basic::Compression;
use pipeline_api::{Code, Result};
use uuid::Uuid;

use crate::error::OrCode;

/// This tells our files from those that another engine's compaction wrote.
const OWN_PREFIX: &str = "pipeline-";
const LABEL_PREFIX: &str = "from-";

/// Where and how a table's new files are written.
#[derive(Clone)]
pub struct FileFactory {
    pub io: FileIO,
    /// The table's folder, with no slash at the end.
    pub location: String,
    /// The folders for data and for metadata, which the table's properties may put elsewhere.
    pub data_folder: String,
    pub metadata_folder: String,
    pub table: Uuid,
    /// A data file is closed once it has reached this size.
    pub target_bytes: u64,
    pub compression: Compression,
}

impl FileFactory {
    fn new_path(&self, folder: &str, extension: &str) -> String {
        format!("{folder}/{}{}.{extension}", own_prefix(self.table), Uuid::new_v4())
    }

    /// Names a file of rows or of deletes. In a merged table, `label` tells which origin it belongs to.
    pub fn new_data_path(&self, label: Option<&str>, extension: &str) -> String {
        match label {
            Some(label) => self.new_path(&self.data_folder, &format!("{LABEL_PREFIX}{label}.{extension}")),
            None => self.new_path(&self.data_folder, extension),
        }
    }

    pub fn new_manifest_path(&self) -> String {
        format!("{}/{}-m{}.avro", self.metadata_folder, Uuid::new_v4(), number(self.table))
    }

    pub fn new_manifest_list_path(&self) -> String {
        format!("{}/snap-{}-0-{}.avro", self.metadata_folder, number(self.table), Uuid::new_v4())
    }

    pub fn new_removals_path(&self) -> String {
        self.new_path(&self.metadata_folder, "removals.stats")
    }

    /// Every folder that new files go to.
    pub fn folders(&self) -> [&str; 2] {
        [&self.data_folder, &self.metadata_folder]
    }

    /// Whether a pipeline has written a file of this name for this very table.
    pub fn has_named(&self, name: &str) -> bool {
        let number = number(self.table);
        name.starts_with(&own_prefix(self.table))
            || name.starts_with(&format!("snap-{number}-"))
            || name.ends_with(&format!("-m{number}.avro"))
    }

    /// Whether a file belongs to this table alone, by its place or by its name.
    pub fn owns(&self, path: &str) -> bool {
        path.starts_with(&format!("{}/", self.location))
            || path.rsplit('/').next().is_some_and(|name| self.has_named(name))
    }

    pub async fn open_writer(&self, path: &str) -> Result<Box<dyn FileWrite>> {
        self.io.new_output(path).or_code(Code::Io)?.writer().await.or_code(Code::Io)
    }
}

/// What tells a table's files from those of another that has taken its place.
fn number(table: Uuid) -> u64 {
    table.as_u64_pair().1 & 0xffff_ffff_ffff
}

/// What the names of our data files in a table start with.
fn own_prefix(table: Uuid) -> String {
    format!("{OWN_PREFIX}t{:012x}-", number(table))
}

/// The label that [`FileFactory::new_data_path`] has put in a file's name.
pub fn origin_label(path: &str) -> Option<&str> {
    path.rsplit('/').next()?.split('.').nth(1)?.strip_prefix(LABEL_PREFIX)
}

/// Whether a pipeline wrote the file, and not another engine.
pub fn is_own_file(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(OWN_PREFIX))
}
