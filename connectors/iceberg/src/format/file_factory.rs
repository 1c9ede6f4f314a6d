//! The names and places of a table's files.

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
    /// The [`own_prefix`] of the table.
    pub prefix: String,
    /// A data file is closed once it has reached this size.
    pub target_bytes: u64,
    pub compression: Compression,
}

impl FileFactory {
    fn new_path(&self, folder: &str, extension: &str) -> String {
        format!("{folder}/{}{}.{extension}", self.prefix, Uuid::new_v4())
    }

    /// Names a file of rows or of deletes. In a merged table, `label` tells which origin it belongs to.
    pub fn new_data_path(&self, label: Option<&str>, extension: &str) -> String {
        match label {
            Some(label) => self.new_path(&self.data_folder, &format!("{LABEL_PREFIX}{label}.{extension}")),
            None => self.new_path(&self.data_folder, extension),
        }
    }

    pub fn new_manifest_path(&self) -> String {
        self.new_path(&self.metadata_folder, "avro")
    }

    pub fn new_manifest_list_path(&self) -> String {
        self.new_path(&self.metadata_folder, "list.avro")
    }

    pub fn new_removals_path(&self) -> String {
        self.new_path(&format!("{}/pending", self.location), "removals")
    }

    /// Every folder that new files go to.
    pub fn folders(&self) -> [String; 3] {
        [self.data_folder.clone(), self.metadata_folder.clone(), format!("{}/pending", self.location)]
    }

    /// Whether a file belongs to this table alone, by its place or by its name.
    pub fn owns(&self, path: &str) -> bool {
        path.starts_with(&format!("{}/", self.location))
            || path.rsplit('/').next().is_some_and(|name| name.starts_with(&self.prefix))
    }

    pub async fn open_writer(&self, path: &str) -> Result<Box<dyn FileWrite>> {
        self.io.new_output(path).or_code(Code::Io)?.writer().await.or_code(Code::Io)
    }
}

/// What the names of our files in a table start with. It differs for a table that took the place of another.
pub fn own_prefix(table: Uuid) -> String {
    let (_, low_bits) = table.as_u64_pair();
    format!("{OWN_PREFIX}t{:012x}-", low_bits & 0xffff_ffff_ffff)
}

/// The label that [`FileFactory::new_data_path`] has put in a file's name.
pub fn origin_label(path: &str) -> Option<&str> {
    path.rsplit('/').next()?.split('.').nth(1)?.strip_prefix(LABEL_PREFIX)
}

/// Whether a pipeline wrote the file, and not another engine.
pub fn is_own_file(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(OWN_PREFIX))
}
