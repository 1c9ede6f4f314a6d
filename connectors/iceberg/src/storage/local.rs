//! The operations on the local disk that the Iceberg crate lacks.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use pipeline_api::{Error, Result};

/// A file in a folder, whether on the disk or in a bucket.
pub struct FolderEntry {
    pub name: String,
    pub written_at: SystemTime,
}

/// The path of a location that may be a `file:` URL.
pub fn local_path(location: &str) -> &Path {
    Path::new(location.strip_prefix("file://").or(location.strip_prefix("file:")).unwrap_or(location))
}

/// Makes a file outlast a power cut, together with its name in this many folders above it. An object needs nothing.
pub fn sync_with_folders(location: &str, folders: usize) -> Result<()> {
    if pipeline_s3::split(location).is_some() {
        return Ok(());
    }
    for path in local_path(location).ancestors().take(folders + 1) {
        File::open(path).and_then(|file| file.sync_all()).map_err(|cause| Error::io("write", path, cause))?;
    }
    Ok(())
}

/// Lists the entries whose names start with `prefix`. A folder that does not exist has none.
pub fn list(folder: &Path, prefix: &str) -> io::Result<Vec<FolderEntry>> {
    let entries = match std::fs::read_dir(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };

    let mut found = Vec::new();
    for entry in entries {
        let entry = entry?;
        if let Ok(name) = entry.file_name().into_string()
            && name.starts_with(prefix)
            && let Ok(written_at) = entry.metadata().and_then(|metadata| metadata.modified())
        {
            found.push(FolderEntry { name, written_at });
        }
    }
    Ok(found)
}

/// Creates a file, whole or not at all. Returns `false` if the name is taken.
pub fn create(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    match write_and_link(path, bytes) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(cause),
    }
}

fn write_and_link(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("/"));
    std::fs::create_dir_all(folder)?;

    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}
