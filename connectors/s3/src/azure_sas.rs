//! An Azure container that is reached with a shared access signature.
//!
//! object_store deletes even one blob with a batch, which is a request to the whole container. A catalog's signature
//! covers only a table's folder, and Azurite fails on a batch with any signature. So each blob is deleted by itself.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::azure::{MicrosoftAzure, split_sas};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result,
};
use pipeline_api::{Code, Error, root_cause};
use url::Url;

use crate::client::unusable;

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct SignedContainer {
    blobs: MicrosoftAzure,
    http: reqwest::Client,
    /// The container's address with the signature as its query, which makes it a secret.
    url: Url,
}

impl SignedContainer {
    /// `address` is the container's, and `blobs` is its client.
    pub fn new(blobs: MicrosoftAzure, address: &str, signature: &str) -> pipeline_api::Result<Self> {
        let mut url = Url::parse(address).map_err(|cause| unusable(address, cause))?;
        let pairs = split_sas(signature).map_err(|cause| unusable(address, cause))?;
        url.query_pairs_mut().extend_pairs(pairs);
        let http = reqwest::Client::builder().timeout(TIMEOUT).build().map_err(|cause| unusable(address, cause))?;
        Ok(Self { blobs, http, url })
    }
}

/// A blob that is missing is no error.
async fn delete_blob(http: reqwest::Client, mut url: Url, key: Result<Path>) -> Result<Path> {
    let key = key?;
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.extend(key.parts());
    }

    let error = match http.delete(url).send().await {
        Ok(reply) => {
            let status = reply.status().as_u16();
            let answer = format!("Azure Storage answered with status {status}");
            match status {
                200..=299 | 404 => return Ok(key),
                408 | 429 | 500..=599 => Error::new(Code::Busy, answer),
                _ => Error::new(Code::PermissionDenied, format!("{answer}. Check that the signature allows deletes")),
            }
        }
        Err(cause) => {
            let reason = root_cause(&cause.without_url());
            Error::new(Code::Unreachable, format!("Azure Storage did not answer: {reason}"))
        }
    };
    Err(object_store::Error::Generic { store: "Azure", source: Box::new(error) })
}

#[async_trait]
impl ObjectStore for SignedContainer {
    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let http = self.http.clone();
        let url = self.url.clone();
        keys.then(move |key| delete_blob(http.clone(), url.clone(), key)).boxed()
    }

    async fn put_opts(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.blobs.put_opts(key, payload, options).await
    }

    async fn put_multipart_opts(&self, key: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.blobs.put_multipart_opts(key, options).await
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        self.blobs.get_opts(key, options).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.blobs.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.blobs.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.blobs.copy_opts(from, to, options).await
    }
}

impl fmt::Display for SignedContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.blobs, f)
    }
}

impl fmt::Debug for SignedContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.blobs, f)
    }
}
