//! The requests for one object in a bucket, in any store.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use iceberg::Result;
use iceberg::io::{FileMetadata, FileRead, FileWrite};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use pipeline_api::{Code, Error};
use pipeline_s3::Store;
use tokio::io::AsyncWriteExt;

use super::local::FolderEntry;
use super::log_name::log_name;
use crate::error::wrap;

/// An upload holds a few parts of this size in memory.
const PART_BYTES: usize = 8 << 20;
const MOST_CONCURRENT_PARTS: usize = 2;

pub struct S3Object {
    pub store: Store,
    pub client: Arc<dyn ObjectStore>,
    pub key: Path,
    /// The whole URL, for messages.
    pub location: String,
    /// The client's keys were issued for a while only.
    pub has_expiring_keys: bool,
}

pub fn parse_key(location: &str, key: &str) -> Result<Path> {
    Path::parse(key).map_err(|cause| wrap(location, Error::new(Code::UnsupportedTable, cause.to_string())))
}

impl S3Object {
    pub async fn exists(&self) -> Result<bool> {
        match pipeline_s3::head(&*self.client, &self.key).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(cause) => Err(self.failure(cause)),
        }
    }

    pub async fn metadata(&self) -> Result<FileMetadata> {
        let found = pipeline_s3::head(&*self.client, &self.key).await.map_err(|cause| self.failure(cause))?;
        Ok(FileMetadata { size: found.size })
    }

    pub async fn get(&self) -> Result<Bytes> {
        let reply = self.client.get(&self.key).await.map_err(|cause| self.failure(cause))?;
        reply.bytes().await.map_err(|cause| self.failure(cause))
    }

    pub async fn put(&self, bytes: Bytes) -> Result<()> {
        self.client.put(&self.key, bytes.into()).await.map_err(|cause| self.failure(cause))?;
        Ok(())
    }

    /// Creates the object, whole or not at all. Returns `false` if the name is taken.
    pub async fn create(&self, bytes: &[u8]) -> Result<bool> {
        pipeline_s3::create(&*self.client, &self.key, bytes).await.map_err(|cause| self.failure(cause))
    }

    pub fn upload(self) -> Upload {
        let writer = BufWriter::with_capacity(self.client.clone(), self.key.clone(), PART_BYTES);
        Upload { writer: writer.with_max_concurrency(MOST_CONCURRENT_PARTS), object: self, size: 0 }
    }

    pub async fn delete(&self) -> Result<()> {
        match self.client.delete(&self.key).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(self.failure(cause)),
        }
    }

    /// Takes the key for a folder, and lists the objects in it whose names start with `prefix`.
    pub async fn list(&self, prefix: &str) -> Result<Vec<FolderEntry>> {
        let start = format!("{}/{prefix}", self.key);
        let listing = self.client.list_with_offset(Some(&self.key), &parse_key(&self.location, &start)?);
        let objects: Vec<ObjectMeta> = listing.try_collect().await.map_err(|cause| self.failure(cause))?;

        let mut found = Vec::new();
        for object in objects {
            if object.location.as_ref().starts_with(&start)
                && let Some(name) = object.location.filename()
            {
                found.push(FolderEntry { name: name.to_owned(), written_at: object.last_modified.into() });
            }
        }
        Ok(found)
    }

    fn failure(&self, cause: object_store::Error) -> iceberg::Error {
        let mut error = pipeline_s3::failure(self.store, &cause);
        // The keys may have expired, and recovery gets new ones.
        if self.has_expiring_keys && pipeline_s3::is_refusal(&cause) {
            error = Error::new(Code::Busy, error.message());
        }
        wrap(&log_name(&self.location), error)
    }
}

#[async_trait]
impl FileRead for S3Object {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        tracing::trace!("reading bytes {range:?} of {}", log_name(&self.location));
        self.client.get_range(&self.key, range).await.map_err(|cause| self.failure(cause))
    }
}

/// An object that is written in parts.
pub struct Upload {
    writer: BufWriter,
    object: S3Object,
    size: u64,
}

#[async_trait]
impl FileWrite for Upload {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.size += bytes.len() as u64;
        self.writer.put(bytes).await.map_err(|cause| self.object.failure(cause))
    }

    async fn close(&mut self) -> Result<FileMetadata> {
        let Err(cause) = self.writer.shutdown().await else {
            return Ok(FileMetadata { size: self.size });
        };
        Err(match cause.downcast::<object_store::Error>() {
            Ok(cause) => self.object.failure(cause),
            Err(cause) => wrap(&self.object.location, Error::new(Code::Io, cause.to_string())),
        })
    }
}
