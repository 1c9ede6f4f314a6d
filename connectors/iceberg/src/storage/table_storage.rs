//! A table's files, on local disk or S3, as the Iceberg crate asks for them.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use iceberg::io::{
    FileIO, FileIOBuilder, FileMetadata, FileRead, FileWrite, InputFile, LocalFsStorage, OutputFile, Storage,
    StorageConfig, StorageFactory,
};
use iceberg::{ErrorKind, Result};
use object_store::buffered::BufWriter;
use object_store::{ObjectStore, ObjectStoreExt};
use pipeline_api::lock;
use pipeline_s3::S3Settings;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

/// Marks an error that is worth a retry. It is text, because text is all that comes through Parquet's and Iceberg's errors.
pub const MAY_PASS: &str = " [may pass]";
const PART_BYTES: usize = 8 << 20;

/// Clones share their keys. The crate wants it serializable, and nothing here serializes it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Files {
    #[serde(skip)]
    s3: Arc<Mutex<Buckets>>,
}

#[derive(Default)]
struct Buckets {
    settings: S3Settings,
    clients: HashMap<String, Arc<dyn ObjectStore>>,
}

impl std::fmt::Debug for Buckets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.settings.fmt(f)
    }
}

struct Object {
    client: Arc<dyn ObjectStore>,
    key: object_store::path::Path,
    path: String,
    /// Such keys expire, and recovery gets new ones.
    has_token: bool,
}

pub fn local(path: &str) -> &Path {
    Path::new(path.strip_prefix("file://").or(path.strip_prefix("file:")).unwrap_or(path))
}

fn failed(path: &str, cause: impl std::fmt::Display) -> iceberg::Error {
    iceberg::Error::new(ErrorKind::Unexpected, format!("{path}: {cause}"))
}

impl Object {
    fn failed(&self, cause: object_store::Error) -> iceberg::Error {
        let cause = pipeline_s3::failure(&cause);
        failed(
            &self.path,
            format!(
                "{cause}{}",
                if cause.is_transient() || (self.has_token && cause.to_string().starts_with("S3 answered")) {
                    MAY_PASS
                } else {
                    ""
                }
            ),
        )
    }
}

impl Files {
    pub fn new(settings: &S3Settings) -> Self {
        let files = Self::default();
        files.use_settings(settings);
        files
    }

    /// For keys that a catalog hands out, and replaces before they expire.
    pub fn use_settings(&self, settings: &S3Settings) {
        let mut buckets = lock(&self.s3);
        if buckets.settings != *settings {
            *buckets = Buckets { settings: settings.clone(), clients: HashMap::new() };
        }
    }

    pub fn io(&self) -> FileIO {
        FileIOBuilder::new(Arc::new(self.clone())).build()
    }

    /// `None` for a local path.
    fn object(&self, path: &str) -> Result<Option<Object>> {
        let Some((bucket, key)) = pipeline_s3::split(path) else {
            return if local(path).is_absolute() {
                Ok(None)
            } else {
                Err(failed(path, "only local files and S3 are supported"))
            };
        };
        let mut buckets = lock(&self.s3);
        if !buckets.clients.contains_key(bucket) {
            let client = buckets.settings.client(bucket).map_err(|cause| failed(path, cause))?;
            buckets.clients.insert(bucket.to_owned(), Arc::new(client));
        }
        let key = object_store::path::Path::parse(key).map_err(|cause| failed(path, cause))?;
        Ok(Some(Object {
            client: buckets.clients[bucket].clone(),
            key,
            path: path.to_owned(),
            has_token: buckets.settings.session_token.is_some(),
        }))
    }

    /// The files in a folder whose names start with `prefix`, each with when it was written.
    pub async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<(String, SystemTime)>> {
        let Some(object) = self.object(folder)? else {
            let entries = match std::fs::read_dir(local(folder)) {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries
                    .and_then(Iterator::collect::<std::io::Result<Vec<_>>>)
                    .map_err(|cause| failed(folder, cause))?,
            };
            let describe = |entry: &std::fs::DirEntry| {
                let name = entry.file_name().into_string().ok().filter(|name| name.starts_with(prefix))?;
                Some((name, entry.metadata().ok()?.modified().ok()?))
            };
            return Ok(entries.iter().filter_map(describe).collect());
        };
        let start = format!("{}/{prefix}", object.key);
        let listed = object.client.list_with_offset(
            Some(&object.key),
            &object_store::path::Path::parse(&start).map_err(|cause| failed(folder, cause))?,
        );
        let listed: Vec<_> = listed.try_collect().await.map_err(|cause| object.failed(cause))?;
        let own = listed.iter().filter(|found| found.location.as_ref().starts_with(&start));
        Ok(own.filter_map(|found| Some((found.location.filename()?.to_owned(), found.last_modified.into()))).collect())
    }

    /// Whole or not at all. Returns `false` if the name is taken.
    pub async fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        let Some(object) = self.object(path)? else {
            let folder = local(path).parent().unwrap_or(Path::new("/"));
            let created = std::fs::create_dir_all(folder).and_then(|()| {
                let mut file = tempfile::Builder::new()
                    .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
                    .tempfile_in(folder)?;
                file.write_all(&bytes).and_then(|()| file.as_file().sync_all())?;
                Ok(file.persist_noclobber(local(path)).map(drop)?)
            });
            return match created {
                Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => Ok(false),
                created => created.map(|()| true).map_err(|cause| failed(path, cause)),
            };
        };
        pipeline_s3::create(&*object.client, &object.key, &bytes).await.map_err(|cause| object.failed(cause))
    }
}

#[typetag::serde]
impl StorageFactory for Files {
    fn build(&self, _: &StorageConfig) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
#[typetag::serde]
impl Storage for Files {
    async fn exists(&self, path: &str) -> Result<bool> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.exists(path).await };
        match object.client.head(&object.key).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(|cause| object.failed(cause)),
        }
    }

    async fn metadata(&self, path: &str) -> Result<FileMetadata> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.metadata(path).await };
        Ok(FileMetadata { size: object.client.head(&object.key).await.map_err(|cause| object.failed(cause))?.size })
    }

    async fn read(&self, path: &str) -> Result<Bytes> {
        let bytes = match self.object(path)? {
            Some(object) => async { object.client.get(&object.key).await?.bytes().await }
                .await
                .map_err(|cause| object.failed(cause))?,
            None => LocalFsStorage.read(path).await?,
        };
        // The crate reads manifests through this, and offers no other place to change what it sees.
        Ok(crate::avro_names::repair_manifest(&bytes).unwrap_or(bytes))
    }

    async fn reader(&self, path: &str) -> Result<Box<dyn FileRead>> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.reader(path).await };
        Ok(Box::new(object))
    }

    async fn write(&self, path: &str, bytes: Bytes) -> Result<()> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.write(path, bytes).await };
        object.client.put(&object.key, bytes.into()).await.map(drop).map_err(|cause| object.failed(cause))
    }

    async fn writer(&self, path: &str) -> Result<Box<dyn FileWrite>> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.writer(path).await };
        let writer =
            BufWriter::with_capacity(object.client.clone(), object.key.clone(), PART_BYTES).with_max_concurrency(2);
        Ok(Box::new(Upload { writer, object, size: 0 }))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let Some(object) = self.object(path)? else { return LocalFsStorage.delete(path).await };
        match object.client.delete(&object.key).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => deleted.map_err(|cause| object.failed(cause)),
        }
    }

    async fn delete_prefix(&self, path: &str) -> Result<()> {
        Err(failed(path, "the pipeline never deletes a folder"))
    }

    async fn delete_stream(&self, paths: BoxStream<'static, String>) -> Result<()> {
        paths.map(Ok).try_for_each(|path| async move { self.delete(&path).await }).await
    }

    fn new_input(&self, path: &str) -> Result<InputFile> {
        Ok(InputFile::new(Arc::new(self.clone()), path.to_owned()))
    }

    fn new_output(&self, path: &str) -> Result<OutputFile> {
        Ok(OutputFile::new(Arc::new(self.clone()), path.to_owned()))
    }
}

#[async_trait]
impl FileRead for Object {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.client.get_range(&self.key, range).await.map_err(|cause| self.failed(cause))
    }
}

struct Upload {
    writer: BufWriter,
    object: Object,
    size: u64,
}

#[async_trait]
impl FileWrite for Upload {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.size += bytes.len() as u64;
        self.writer.put(bytes).await.map_err(|cause| self.object.failed(cause))
    }

    async fn close(&mut self) -> Result<FileMetadata> {
        match self.writer.shutdown().await.map_err(std::io::Error::downcast) {
            Ok(()) => Ok(FileMetadata { size: self.size }),
            Err(Ok(cause)) => Err(self.object.failed(cause)),
            Err(Err(cause)) => Err(failed(&self.object.path, cause)),
        }
    }
}
