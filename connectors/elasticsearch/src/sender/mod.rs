//! Carries out the steps of a journal.
//!
//! **Invariant.** No document ever goes back to an older version, and none comes back after its delete. Three things see
//! to that, and none of them depends on how long the server remembers a delete.
//!
//! - A step begins only once the one before is recorded as done, and no recorded step is done again.
//! - Each connection writes through an alias of its own, and takes away all earlier ones before it writes. A request of a
//!   frozen instance, or one that the network has held up, then finds no index.
//! - A request is repeated only if the server has refused it. After any doubt, the sink connects anew.
//!
//! A request that the server has begun to work on when its alias goes is still harmless, since each document has a version.
//!
//! **Crashes.** The next connection does the unrecorded step again, with the same versions.
//!
//! `bulk` sends documents, and `indexes` does the steps that concern whole indexes.

mod bulk;
mod indexes;

use std::collections::HashMap;
use std::path::Path;

use pipeline_api::journal::Journal;
use pipeline_api::{Code, Error, Marker, Rejections, Result, TableId, fault, lock};
use uuid::Uuid;

use self::bulk::{Ingest, Rejected};
use self::indexes::Copying;
use crate::client::Client;
use crate::config::ElasticsearchConfig;
use crate::index::{Owner, name_of};
use crate::progress::{Progress, ProgressDocument};
use crate::state::Commit;
use crate::step::{Action, Document, Step};

pub struct Sender {
    config: ElasticsearchConfig,
    client: Client,
    document: ProgressDocument,
    /// By a table's name, this connection's alias of its write index.
    aliases: HashMap<String, String>,
    /// It is nil until the first start.
    pub lineage: Uuid,
    /// This only decides which rows may be rejected. The rows themselves are in the progress.
    rejections: Rejections,
}

impl Sender {
    /// Makes sure that no earlier instance records another step.
    pub async fn connect(config: &ElasticsearchConfig, rejections: Rejections) -> Result<Self> {
        let client = Client::connect(config).await?;
        let mut document = ProgressDocument::read(&client, &config.marker_index, &config.writer()).await?;
        let progress = &mut document.progress;
        if lock(&config.fence).is_some_and(|own| progress.fence > own) && progress.instance != config.instance {
            return Err(Error::new(
                Code::Fenced,
                format!("another instance of this pipeline has taken over {client}, so this one stops"),
            ));
        }
        progress.fence += 1;
        progress.instance = config.instance;
        document.store(&client).await?;
        *lock(&config.fence) = Some(document.progress.fence);
        Ok(Self { config: config.clone(), client, document, aliases: HashMap::new(), lineage: Uuid::nil(), rejections })
    }

    pub fn progress(&self) -> &Progress {
        &self.document.progress
    }

    pub fn server(&self) -> String {
        self.client.to_string()
    }

    fn owner(&self) -> Owner {
        Owner { writer: self.config.writer(), lineage: self.lineage }
    }

    /// A checkpoint that counts has the rejected documents of the steps up to this one.
    pub fn forget_rejected(&mut self, up_to: u64) {
        self.document.progress.rejected.retain(|(step, _)| *step > up_to);
    }

    /// Records a commit that has no step.
    pub async fn mark(&mut self, marker: Marker) -> Result<()> {
        self.document.progress.marker = Some(marker);
        self.document.store(&self.client).await
    }

    /// Does the steps that are not done yet. The documents of a table that `is_replaced` may be lost, since all come again.
    pub async fn send(
        &mut self,
        commit: &Commit,
        folder: &Path,
        is_replaced: &(dyn Fn(&TableId) -> bool + Sync),
    ) -> Result<()> {
        if self.progress().step >= commit.last_step {
            return Ok(());
        }
        self.rejections.take();
        let mut journal = Journal::read_from(folder, &commit.journal, 0)?;
        while let Some(frame) = journal.peek()? {
            journal.pass(&frame);
            let (step, documents) = Step::decode(&frame)?;
            if step.number <= self.progress().step {
                continue;
            }
            self.carry_out(&step, documents, is_replaced).await?;
            fault::point("search-sent");

            let basis = commit.marker.basis.clone().filter(|_| step.number == commit.last_step);
            self.document.progress.step = step.number;
            self.mark(Marker { basis, ..commit.marker.clone() }).await?;
        }
        Ok(())
    }

    async fn carry_out(
        &mut self,
        step: &Step,
        documents: Vec<Document<'_>>,
        is_replaced: &(dyn Fn(&TableId) -> bool + Sync),
    ) -> Result<()> {
        let schema = &step.tables[0];
        let outcome = match &step.action {
            Action::Write => return self.write(step, documents, is_replaced).await,
            Action::Rebuild { edits, copies } => {
                let copying = match (copies, is_replaced(&schema.id)) {
                    (false, _) => Copying::Nothing,
                    (true, false) => Copying::All,
                    (true, true) => Copying::WhatFits,
                };
                self.rebuild(schema, step.number, edits, copying).await
            }
            Action::Swap => self.swap(schema).await,
            Action::Cut { sweep, up_to } => self.cut(schema, sweep, *up_to, step.number).await,
            Action::Drop => self.drop_indexes(&name_of(&schema.id)).await,
        };
        outcome.map_err(|error| of_table(error, &schema.id))
    }

    async fn write(
        &mut self,
        step: &Step,
        documents: Vec<Document<'_>>,
        is_replaced: &(dyn Fn(&TableId) -> bool + Sync),
    ) -> Result<()> {
        let mut aliases = Vec::new();
        for schema in &step.tables {
            aliases.push(self.attach(schema).await.map_err(|error| of_table(error, &schema.id))?);
        }
        for Rejected { document, cause } in
            bulk::send(&self.client, &self.config, &aliases, documents, Ingest::Due).await?
        {
            let schema = &step.tables[document.table];
            let row = bulk::rejected_row(schema, &document, self.server(), cause);
            match self.rejections.push(row.clone()) {
                Ok(()) => self.document.progress.rejected.push((step.number, row)),
                Err(error) if is_replaced(&schema.id) => {
                    tracing::debug!("{}. Its table is copied again", error.message())
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub fn of_table(error: Error, id: &TableId) -> Error {
    if error.is_transient() || error.table().is_some() {
        error
    } else {
        error.within(format!("index {}", name_of(id))).of_table(id)
    }
}
