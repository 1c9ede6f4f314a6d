//! A file or a folder, whether local or in a bucket.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_core::{Error, Result};
use pipeline_s3::{BucketAddress, LOCATION_FORMS, S3Settings};

use crate::bucket::Bucket;
use crate::local::{PARTIAL, create_durably, unless_missing};
use crate::remote::RemoteBucket;

#[derive(Clone)]
pub enum Location {
    Local(PathBuf),
    Remote { bucket: Arc<dyn Bucket>, key: String },
}

impl Location {
    /// `folder` is where a relative path starts.
    pub fn parse(text: &str, folder: &Path, settings: &S3Settings) -> Result<Self, String> {
        let advice = || format!("name a local path, or {LOCATION_FORMS}");
        let Some((address, prefix)) = BucketAddress::parse(text) else {
            let path = text.strip_prefix("file://").or(text.strip_prefix("file:")).unwrap_or(text);
            let is_path = !path.contains("://") && !path.trim().is_empty();
            return is_path.then(|| Self::Local(folder.join(path).components().collect())).ok_or_else(advice);
        };
        if !address.is_valid() || object_store::path::Path::parse(prefix).is_err() {
            return Err(advice());
        }
        let root = Self::Remote { bucket: Arc::new(RemoteBucket::new(address, settings)), key: String::new() };
        Ok(prefix.split('/').filter(|part| !part.is_empty()).fold(root, |parent, part| parent.join(part)))
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(name)),
            Self::Remote { bucket, key } => Self::Remote { bucket: bucket.clone(), key: format!("{key}/{name}") },
        }
    }

    pub fn local(&self) -> Option<&Path> {
        if let Self::Local(path) = self { Some(path) } else { None }
    }

    pub fn is_within(&self, other: &Self) -> bool {
        let whole = |location: &Self| match location {
            Self::Local(path) => std::path::absolute(path).unwrap_or_default(),
            Self::Remote { .. } => location.to_string().into(),
        };
        whole(self).starts_with(whole(other))
    }

    /// Returns `None` if there is no such file.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Local(path) => unless_missing(fs::read(path)).map_err(|cause| Error::io("read", path, cause)),
            Self::Remote { bucket, key } => bucket.read(key),
        }
    }

    /// Reads a part of a file that has those bytes. Returns `None` if there is no such file.
    pub fn read_range(&self, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Local(path) => {
                let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
                let read = fs::File::open(path).and_then(|file| file.read_exact_at(&mut bytes, range.start));
                Ok(unless_missing(read).map_err(|cause| Error::io("read", path, cause))?.map(|()| bytes))
            }
            Self::Remote { bucket, key } => bucket.read_range(key, range),
        }
    }

    /// Stores a whole file durably, or nothing. Returns `false` if the name is taken.
    pub fn create(&self, bytes: &[u8]) -> Result<bool> {
        match self {
            Self::Local(path) => match create_durably(path, bytes) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists && path.exists() => Ok(false),
                created => created.map(|()| true).map_err(|cause| Error::io("write", path, cause)),
            },
            Self::Remote { bucket, key } => bucket.create(key, bytes),
        }
    }

    /// Replaces a file that has one writer. Readers always get a whole file, but it may not outlast a loss of power.
    pub fn replace(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Local(path) => {
                let partial = path.with_extension(&PARTIAL[1..]);
                let replaced = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
                replaced.map_err(|cause| Error::io("write", path, cause))
            }
            Self::Remote { bucket, key } => bucket.replace(key, bytes),
        }
    }

    /// The names of the files in this folder, in order.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names: Vec<String> = match self {
            Self::Local(path) => {
                let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
                let listed = unless_missing(fs::read_dir(path).and_then(|entries| entries.map(name).collect()));
                listed.map_err(|cause| Error::io("list", path, cause))?.unwrap_or_default()
            }
            Self::Remote { bucket, key } => bucket.list(key)?,
        };
        names.sort_unstable();
        Ok(names)
    }

    /// A file that is missing is no error.
    pub fn remove(&self) -> Result<()> {
        match self {
            Self::Local(path) => {
                unless_missing(fs::remove_file(path)).map(drop).map_err(|cause| Error::io("remove", path, cause))
            }
            Self::Remote { bucket, key } => bucket.remove(key),
        }
    }

    pub fn remove_folder(&self) -> Result<()> {
        match self {
            Self::Local(path) => {
                unless_missing(fs::remove_dir_all(path)).map(drop).map_err(|cause| Error::io("remove", path, cause))
            }
            Self::Remote { .. } => self.list()?.iter().try_for_each(|name| self.join(name).remove()),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote { bucket, key } => write!(f, "{}{key}", bucket.url()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_buckets_are_told_apart() {
        let shown =
            |text| Location::parse(text, Path::new("here"), &S3Settings::default()).ok().map(|at| at.to_string());
        assert_eq!(shown("./state").as_deref(), Some("here/state"));
        assert_eq!(shown("file:///state").as_deref(), Some("/state"));
        assert_eq!(shown("s3a://lake/a/b/").as_deref(), Some("s3://lake/a/b"));
        assert_eq!(shown("gs://lake/a").as_deref(), Some("gs://lake/a"));
        assert_eq!(shown("abfs://lake@shop.example/a").as_deref(), Some("abfss://lake@shop.example/a"));
        for wrong in ["", "ftp://lake/a", "abfss://lake/a", "s3://", "s3://key:secret@lake/a", "s3://lake/../a"] {
            assert_eq!(shown(wrong), None, "{wrong}");
        }
    }
}
