//! Durable operations on local files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use tokio::runtime::{Handle, RuntimeFlavor};

/// The suffix of a local file that is still being written.
pub const PARTIAL: &str = ".partial";

/// Runs blocking work on this thread, and lets the runtime's other threads take over its tasks meanwhile.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Turns the error for a missing file into `None`.
pub fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a new file's name outlast a loss of power.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Creates a folder and its missing parents, durably.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let new: Vec<&Path> =
        folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.is_dir()).collect();
    fs::create_dir_all(folder)?;
    new.into_iter().try_for_each(sync_name)
}

/// Stores a whole file or nothing, and fails if its name is taken.
pub fn create_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_folder(parent(path))?;
    let mut file = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(parent(path))?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_data()?;
    file.persist_noclobber(path)?;
    sync_name(path)
}
