//! One pool of connections to S3 for all the tables that have a client of their own.

use std::sync::{Arc, Mutex};

use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use pipeline_api::lock;

/// Clones share their pool. Without that, each table would read the system's authorities and make its own handshakes.
#[derive(Debug, Clone, Default)]
pub struct SharedConnections(Arc<Mutex<Option<HttpClient>>>);

impl HttpConnector for SharedConnections {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let mut shared = lock(&self.0);
        if let Some(client) = &*shared {
            return Ok(client.clone());
        }
        let client = ReqwestConnector::default().connect(options)?;
        *shared = Some(client.clone());
        Ok(client)
    }
}
