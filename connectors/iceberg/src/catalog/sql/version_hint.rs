//! The file `metadata/version-hint.text` of a table on a local disk. It names the current metadata file, so that readers
//! such as DuckDB can open the table by its folder, without the catalog.
//!
//! **Invariant.** The hint names a metadata file that has been committed, and it never goes back.
//!
//! **Crashes.** The hint is replaced whole, after the commit. A crash in between, or a commit by another engine, leaves
//! it behind until this sink next loads the table. The sink itself never goes by it.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pipeline_api::{Error, Result, lock};

use crate::storage::local_path;

const HINT: &str = "version-hint.text";
const METADATA_SUFFIX: &str = ".metadata.json";

/// A commit and a load of one table may run at once, and the older of their files must not win.
static UPDATING: Mutex<()> = Mutex::new(());

/// Points the hint at this metadata file, unless it points at a later one.
pub fn advance(metadata_location: &str) -> Result<()> {
    let Some(hint) = hint_path(metadata_location) else { return Ok(()) };
    let name = metadata_location.rsplit('/').next().unwrap_or_default().trim_end_matches(METADATA_SUFFIX);

    let _updating = lock(&UPDATING);
    let current = std::fs::read_to_string(&hint).unwrap_or_default();
    if version(&current) >= version(name) {
        return Ok(());
    }
    replace(&hint, name).map_err(|cause| Error::io("write", &hint, cause))
}

/// A table that is dropped, or made again in the same folder, must not be found by its former hint.
pub fn remove(metadata_location: &str) -> Result<()> {
    let Some(hint) = hint_path(metadata_location) else { return Ok(()) };
    match std::fs::remove_file(&hint) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io("remove", &hint, cause)),
        _ => Ok(()),
    }
}

/// A table on S3 has no hint, since each would cost a further request for every commit.
fn hint_path(metadata_location: &str) -> Option<PathBuf> {
    pipeline_s3::split(metadata_location).is_none().then(|| local_path(metadata_location).with_file_name(HINT))
}

/// The number that a metadata file's name starts with, as in `00012-UUID`.
fn version(name: &str) -> Option<u64> {
    name.split_once('-')?.0.parse().ok()
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("/"));
    let mut file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
