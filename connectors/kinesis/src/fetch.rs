//! Fetches one shard's next page.

use pipeline_api::Result;

use crate::api::{Page, Start};
use crate::client::Client;
use crate::stream::{RetentionCheck, now_millis};

pub struct Fetch {
    pub stream: String,
    pub shard: String,
    /// The iterator that the last page has given.
    pub iterator: Option<String>,
    /// Where a new iterator starts.
    pub start: Start,
    pub limit: usize,
    pub retention: RetentionCheck,
}

pub struct Fetched {
    pub page: Page,
    /// When the page was asked for, in milliseconds since 1970.
    pub asked_at: i64,
}

impl Fetch {
    pub async fn run(self, client: &Client) -> Result<Fetched> {
        let asked_at = now_millis();
        let mut page = None;
        if let Some(iterator) = &self.iterator {
            page = client.records(&self.stream, iterator, self.limit).await?;
        }
        let page = match page {
            Some(page) => page,
            None => client.first_page(&self.stream, &self.shard, &self.start, self.limit).await?,
        };

        // This comes last, since records may also expire while the page is fetched.
        self.retention.run(client).await?;
        Ok(Fetched { page, asked_at })
    }
}
