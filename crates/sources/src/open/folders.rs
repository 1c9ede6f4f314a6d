//! A source removes the files in its folders that it does not need, so each of a list has folders of its own.

use std::path::{Path, PathBuf};

use pipeline_api::{Error, Result};
use pipeline_storage::{Location, create_folder};

/// Whether a folder is one that a source of a list has beside the folder `plain`.
pub fn is_folder_of_source(folder: &str, plain: &str) -> bool {
    let name = folder.strip_prefix(plain).and_then(|rest| rest.strip_prefix('.'));
    name.is_some_and(|name| name.chars().all(|character| character.is_alphanumeric() || "_-".contains(character)))
}

/// `name` is `None` for the source that was once the file's only one.
pub fn path(plain: &Path, name: Option<&str>) -> PathBuf {
    name.map_or_else(|| plain.to_owned(), |name| plain.with_extension(name))
}

pub fn create(plain: &Path, name: Option<&str>) -> Result<PathBuf> {
    let folder = path(plain, name);
    create_folder(&folder).map_err(|cause| Error::io("create", &folder, cause))?;
    Ok(folder)
}

pub fn remove(folder: PathBuf) -> Result<()> {
    Location::Local(folder).remove_folder()
}
