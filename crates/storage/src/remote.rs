//! A bucket in an object store, behind blocking calls.

use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use pipeline_core::{Code, Error, Result};
use pipeline_s3::{BucketAddress, S3Settings};
use tokio::runtime::{Builder, Runtime};

use crate::bucket::Bucket;
use crate::local::blocking;

/// Requests have a runtime of their own, so that a call works whatever the callers' threads are waiting for.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

pub struct RemoteBucket {
    address: BucketAddress,
    settings: S3Settings,
    client: OnceLock<Result<Arc<dyn ObjectStore>>>,
}

impl RemoteBucket {
    /// The client connects when it is first used.
    pub fn new(address: BucketAddress, settings: &S3Settings) -> Self {
        Self { address, settings: settings.clone(), client: OnceLock::new() }
    }

    fn call<T>(
        &self,
        action: &str,
        key: &str,
        call: impl AsyncFnOnce(&Arc<dyn ObjectStore>, &Path) -> object_store::Result<T>,
    ) -> Result<T> {
        let runtime =
            RUNTIME.as_ref().map_err(|cause| Error::new(Code::Io, format!("cannot start threads: {cause}")))?;
        let client = self.client.get_or_init(|| self.settings.open(&self.address)).as_ref().map_err(Error::clone)?;
        tracing::trace!("{action} {}{key}", self.url());
        let outcome = blocking(|| runtime.block_on(async { call(client, &Path::parse(key)?).await }));
        outcome.map_err(|cause| {
            pipeline_s3::failure(self.address.store, &cause).within(format!("cannot {action} {}{key}", self.url()))
        })
    }
}

impl Bucket for RemoteBucket {
    fn url(&self) -> String {
        self.address.url()
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call("read", key, async |client, path| match client.get(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        })
    }

    fn read_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.call("read", key, async |client, path| match client.get_range(path, range).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.into())),
        })
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        self.call("write", key, async |client, path| pipeline_s3::create(&**client, path, bytes).await)
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.call("write", key, async |client, path| client.put(path, bytes.to_vec().into()).await.map(drop))
    }

    fn list(&self, key: &str) -> Result<Vec<String>> {
        let listed = self.call("list", key, async |client, path| client.list_with_delimiter(Some(path)).await)?;
        Ok(listed.objects.iter().filter_map(|object| object.location.filename()).map(str::to_owned).collect())
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.call("remove", key, async |client, path| match client.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => removed,
        })
    }
}
