//! The storage that the Iceberg crate calls. A location decides whether a call goes to the disk or to a bucket.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use iceberg::Result;
use iceberg::io::{
    FileIO, FileIOBuilder, FileMetadata, FileRead, FileWrite, InputFile, LocalFsStorage, OutputFile, Storage,
    StorageConfig, StorageFactory,
};
use object_store::ObjectStore;
use pipeline_api::{Code, Error, lock};
use pipeline_s3::{BucketAddress, S3Settings, Store};
use serde::{Deserialize, Serialize};

use super::avro_names;
use super::delegation::Delegation;
use super::local::{self, FolderEntry, local_path};
use super::log_name::log_name;
use super::s3_object::{S3Object, parse_key};
use crate::error::{OrCode, wrap};

/// Clones share their settings. The Iceberg crate demands that this be serializable, but nothing serializes it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableStorage {
    #[serde(skip)]
    buckets: Arc<Mutex<Buckets>>,
}

#[derive(Default)]
struct Buckets {
    settings: S3Settings,
    delegation: Option<Arc<dyn Delegation>>,
    /// The client of each bucket that has been used with these settings.
    clients: HashMap<BucketAddress, Arc<dyn ObjectStore>>,
}

impl fmt::Debug for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl Buckets {
    fn client(&mut self, bucket: &BucketAddress) -> pipeline_api::Result<Arc<dyn ObjectStore>> {
        let client = match self.clients.entry(bucket.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let client: Arc<dyn ObjectStore> = match &self.delegation {
                    Some(delegation) if bucket.store == Store::S3 => {
                        Arc::new(self.settings.client_with(&bucket.name, |builder| delegation.apply(builder))?)
                    }
                    _ => self.settings.open(bucket)?,
                };
                entry.insert(client)
            }
        };
        Ok(client.clone())
    }
}

impl TableStorage {
    pub fn new(settings: &S3Settings) -> Self {
        let storage = Self::default();
        storage.use_settings(settings);
        storage
    }

    /// Replaces the settings. A catalog that hands out keys sends new ones before the old ones expire.
    pub fn use_settings(&self, settings: &S3Settings) {
        let mut buckets = lock(&self.buckets);
        if buckets.settings != *settings {
            buckets.settings = settings.clone();
            buckets.clients.clear();
        }
    }

    /// Lets a catalog take over the login to S3, or with `None` gives it back to the settings.
    pub fn delegate(&self, delegation: Option<Arc<dyn Delegation>>) {
        let mut buckets = lock(&self.buckets);
        buckets.delegation = delegation;
        buckets.clients.clear();
    }

    pub fn io(&self) -> FileIO {
        FileIOBuilder::new(Arc::new(self.clone())).build()
    }

    /// Lists the files in a folder whose names start with `prefix`.
    pub async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<FolderEntry>> {
        tracing::debug!("listing {folder}/{prefix}*");
        match self.object(folder)? {
            Some(object) => object.list(prefix).await,
            None => local::list(local_path(folder), prefix).map_err(|cause| disk_failure(folder, cause)),
        }
    }

    /// Creates a file, whole or not at all. Returns `false` if the name is taken.
    pub async fn create(&self, path: &str, bytes: &[u8]) -> Result<bool> {
        tracing::debug!("creating {path}");
        match self.object(path)? {
            Some(object) => object.create(bytes).await,
            None => local::create(local_path(path), bytes).map_err(|cause| disk_failure(path, cause)),
        }
    }

    /// Returns `None` for a local path.
    fn object(&self, path: &str) -> Result<Option<S3Object>> {
        let Some((bucket, key)) = BucketAddress::parse(path) else {
            if local_path(path).is_absolute() {
                return Ok(None);
            }
            let message = "only local files, S3, Azure Storage and Google Cloud Storage are supported";
            return Err(wrap(path, Error::new(Code::UnsupportedTable, message)));
        };

        let mut buckets = lock(&self.buckets);
        Ok(Some(S3Object {
            store: bucket.store,
            client: buckets.client(&bucket).map_err(|error| wrap(path, error))?,
            key: parse_key(path, key)?,
            location: path.to_owned(),
            has_expiring_keys: buckets.settings.has_expiring_keys(bucket.store)
                || buckets.delegation.as_ref().is_some_and(|delegation| delegation.has_expiring_keys()),
        }))
    }
}

fn disk_failure(path: &str, cause: std::io::Error) -> iceberg::Error {
    wrap(path, Error::new(Code::Io, cause.to_string()))
}

/// Deletes a file that nothing refers to. A failure is only logged, since the file does no harm.
pub async fn discard(io: &FileIO, path: &str) {
    if let Err(error) = io.delete(path).await.or_code(Code::Io) {
        let name = log_name(path);
        tracing::warn!("cannot delete the unused file {name}: {}", error.to_string().replace(path, &name));
    }
}

/// Does as [`discard`] where nothing can be awaited. In a bucket, the process may end first.
pub fn discard_on_drop(io: &FileIO, path: &str) {
    if pipeline_s3::split(path).is_none() {
        let _ = std::fs::remove_file(super::local_path(path));
    } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        let (io, path) = (io.clone(), path.to_owned());
        runtime.spawn(async move { discard(&io, &path).await });
    }
}

#[typetag::serde]
impl StorageFactory for TableStorage {
    fn build(&self, _: &StorageConfig) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
#[typetag::serde]
impl Storage for TableStorage {
    async fn exists(&self, path: &str) -> Result<bool> {
        match self.object(path)? {
            Some(object) => object.exists().await,
            None => LocalFsStorage.exists(path).await,
        }
    }

    async fn metadata(&self, path: &str) -> Result<FileMetadata> {
        match self.object(path)? {
            Some(object) => object.metadata().await,
            None => LocalFsStorage.metadata(path).await,
        }
    }

    async fn read(&self, path: &str) -> Result<Bytes> {
        tracing::debug!("reading {}", log_name(path));
        let bytes = match self.object(path)? {
            Some(object) => object.get().await?,
            None => LocalFsStorage.read(path).await?,
        };
        // The Iceberg crate reads manifests through this method, and offers no other place to change what it sees.
        Ok(avro_names::repair_manifest(&bytes).unwrap_or(bytes))
    }

    async fn reader(&self, path: &str) -> Result<Box<dyn FileRead>> {
        tracing::debug!("opening {}", log_name(path));
        match self.object(path)? {
            Some(object) => Ok(Box::new(object)),
            None => LocalFsStorage.reader(path).await,
        }
    }

    async fn write(&self, path: &str, bytes: Bytes) -> Result<()> {
        tracing::debug!("writing {path}");
        match self.object(path)? {
            Some(object) => object.put(bytes).await,
            None => LocalFsStorage.write(path, bytes).await,
        }
    }

    async fn writer(&self, path: &str) -> Result<Box<dyn FileWrite>> {
        tracing::debug!("writing {path}");
        match self.object(path)? {
            Some(object) => Ok(Box::new(object.upload())),
            None => LocalFsStorage.writer(path).await,
        }
    }

    async fn delete(&self, path: &str) -> Result<()> {
        tracing::debug!("deleting {}", log_name(path));
        match self.object(path)? {
            Some(object) => object.delete().await,
            None => LocalFsStorage.delete(path).await,
        }
    }

    async fn delete_prefix(&self, path: &str) -> Result<()> {
        Err(wrap(path, Error::new(Code::Internal, "the pipeline never deletes a folder")))
    }

    async fn delete_stream(&self, mut paths: BoxStream<'static, String>) -> Result<()> {
        while let Some(path) = paths.next().await {
            self.delete(&path).await?;
        }
        Ok(())
    }

    fn new_input(&self, path: &str) -> Result<InputFile> {
        Ok(InputFile::new(Arc::new(self.clone()), path.to_owned()))
    }

    fn new_output(&self, path: &str) -> Result<OutputFile> {
        Ok(OutputFile::new(Arc::new(self.clone()), path.to_owned()))
    }
}
