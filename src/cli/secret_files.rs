//! The files that a pipeline file's `${file:PATH}` name. They hold secrets, which may be rotated while it runs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use pipeline_plan::config::references;
use tokio_util::sync::CancellationToken;

/// How long a refused login waits for its file to change. A server often has a new password before the file does.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What the files held at one moment.
#[derive(Clone)]
pub struct SecretFiles {
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl SecretFiles {
    /// `text` is that of the pipeline file at `file`.
    pub fn read(file: &Path, text: &str) -> Self {
        let folder = file.parent().unwrap_or(Path::new(""));
        let mut files = Vec::new();
        for path in references(text).filter_map(|reference| reference.strip_prefix("file:")) {
            let path = folder.join(path);
            // A pipe gives its secret only once, so the pipeline file cannot be expanded again.
            if path.exists() && !path.is_file() {
                return Self { files: Vec::new() };
            }
            if let Ok(contents) = std::fs::read(&path) {
                files.push((path, contents));
            }
        }
        Self { files }
    }

    /// A file that is missing or empty is taken to be in the middle of its change.
    pub fn have_changed(&self) -> bool {
        self.files.iter().any(|(path, earlier)| std::fs::read(path).is_ok_and(|now| !now.is_empty() && now != *earlier))
    }

    /// Returns whether a file has changed in time. No login is tried meanwhile, since a server may lock an account that
    /// fails too often.
    pub async fn await_change(&self, stop: &CancellationToken) -> bool {
        if self.files.is_empty() {
            return false;
        }
        tracing::warn!(
            "waiting up to {}s for a new secret in the files that `${{file:...}}` names",
            LONGEST_WAIT.as_secs()
        );
        let change = async {
            while !self.have_changed() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        matches!(stop.run_until_cancelled(tokio::time::timeout(LONGEST_WAIT, change)).await, Some(Ok(())))
    }
}
