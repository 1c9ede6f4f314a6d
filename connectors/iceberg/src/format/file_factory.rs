//! The names and places of a table's files.

use std::fs::File;
use std::path::Path;

use iceberg::io::FileIO;
use parquet::basic::Compression;
use pipeline_api::{Error, Result};
use uuid::Uuid;

use crate::catalog::Table;
use crate::{settings, storage};

/// Tells our data files from those that another engine's compaction wrote.
const OWN_PREFIX: &str = "pipeline-";
const TAG_PREFIX: &str = "from-";
const TARGET_BYTES: u64 = 256 << 20;
pub const CODECS: [&str; 4] = ["zstd", "snappy", "gzip", "uncompressed"];

/// Where and how a table's new files are written.
#[derive(Clone)]
pub struct Home {
    pub io: FileIO,
    pub location: String,
    /// What their names start with. It differs for a table that took the place of another.
    pub prefix: String,
    pub target_bytes: u64,
    pub compression: Compression,
}

impl Home {
    pub fn of(table: &Table) -> Self {
        let compression = match table.property(settings::CODEC).unwrap_or_default().to_lowercase().as_str() {
            "snappy" => Compression::SNAPPY,
            "gzip" => Compression::GZIP(Default::default()),
            "uncompressed" => Compression::UNCOMPRESSED,
            _ => Compression::ZSTD(Default::default()),
        };
        Self {
            io: table.inner.file_io().clone(),
            location: table.metadata().location().trim_end_matches('/').to_owned(),
            prefix: format!("{OWN_PREFIX}t{:012x}-", table.metadata().uuid().as_u64_pair().1 & 0xffff_ffff_ffff),
            target_bytes: table.number(settings::TARGET_SIZE).unwrap_or(TARGET_BYTES),
            compression,
        }
    }

    pub fn new_path(&self, folder: &str, extension: &str) -> String {
        format!("{}/{folder}/{}{}.{extension}", self.location, self.prefix, Uuid::new_v4())
    }

    /// For a file of rows or of deletes. `tag` names its share of a merged table.
    pub fn new_data_path(&self, tag: Option<&str>, extension: &str) -> String {
        let tag = tag.map(|tag| format!("{TAG_PREFIX}{tag}.")).unwrap_or_default();
        self.new_path("data", &format!("{tag}{extension}"))
    }
}

pub fn tag(path: &str) -> Option<&str> {
    path.rsplit('/').next()?.split('.').nth(1)?.strip_prefix(TAG_PREFIX)
}

pub fn is_own(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(OWN_PREFIX))
}

/// Makes a local file outlast a power cut, with its name in this many folders above it.
pub fn sync_with_folders(location: &str, folders: usize) -> Result<()> {
    if pipeline_s3::split(location).is_some() {
        return Ok(());
    }
    let path = storage::local(location);
    let sync = |path: &Path| {
        File::open(path).and_then(|file| file.sync_all()).map_err(|cause| Error::io("write", path, cause))
    };
    path.ancestors().take(folders + 1).try_for_each(sync)
}

/// Deletes a file that nothing refers to. Leaving it does no harm.
pub async fn discard(file_io: &FileIO, path: &str) {
    if let Err(cause) = file_io.delete(path).await {
        tracing::warn!("cannot delete the unused file {path}: {cause}");
    }
}
