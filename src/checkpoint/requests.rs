//! Requests to copy tables again, left in the state folder for a running or a later run.
//!
//! **Crashes.** A request is removed only after a checkpoint holds the copy that it started, so at worst it starts twice.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use pipeline_api::{Error, Result, TableId};
use serde::{Deserialize, Serialize};

use super::store::create_durably;

const FOLDER: &str = "requests";
/// The format's version is in it.
const EXTENSION: &str = "resnapshot-1";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// The source's, or those of windows and joins.
    pub tables: BTreeSet<TableId>,
    /// Give up the log that has not been read, and go on from the present.
    pub skip_log: bool,
}

impl Request {
    pub fn leave(&self, state_dir: &Path) -> Result<()> {
        let (folder, bytes) = (state_dir.join(FOLDER), serde_json::to_vec(self)?);
        let path = folder.join(format!("{}.{EXTENSION}", uuid::Uuid::new_v4()));
        fs::create_dir_all(&folder)
            .and_then(|()| create_durably(&path, &bytes))
            .map_err(|cause| Error::io("write", &path, cause))
    }
}

/// The waiting requests, merged into one.
#[derive(Default)]
pub struct Requests {
    pub merged: Request,
    files: Vec<PathBuf>,
}

impl Requests {
    pub fn read(state_dir: &Path) -> Result<Self> {
        let folder = state_dir.join(FOLDER);
        let read = || {
            let mut requests = Self::default();
            for entry in fs::read_dir(&folder)? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == EXTENSION) {
                    let request: Request = serde_json::from_slice(&fs::read(&path)?)?;
                    requests.merged.tables.extend(request.tables);
                    requests.merged.skip_log |= request.skip_log;
                    requests.files.push(path);
                }
            }
            Ok(requests)
        };
        match read() {
            Err::<_, io::Error>(cause) if cause.kind() == ErrorKind::NotFound => Ok(Self::default()),
            requests => requests.map_err(|cause| Error::io("read the requests in", &folder, cause)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn remove(self) -> Result<()> {
        self.files.iter().try_for_each(|path| fs::remove_file(path).map_err(|cause| Error::io("remove", path, cause)))
    }
}
