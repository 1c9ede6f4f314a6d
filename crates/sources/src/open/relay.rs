//! Passes one source's events on, as events of the list.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Changes, Error, Event, Output, Result, TableId, TableSchema, UnreadableRecord, lock};

use crate::{Prefix, SourceBlock};

/// What a relay keeps between two steps.
#[derive(Default)]
pub struct Translation {
    /// By its inner id, a table's latest schema with that id and with the outer one.
    schemas: HashMap<TableId, (Arc<TableSchema>, Arc<TableSchema>)>,
    /// For each of the source's partitions, its index among those of the list.
    pub partitions: Vec<u32>,
    /// The index that the source's next new partition gets.
    pub next_partition: u32,
}

impl Translation {
    pub fn schema(&mut self, prefix: &Prefix, inner: &Arc<TableSchema>) -> Arc<TableSchema> {
        if *prefix == Prefix::None {
            return inner.clone();
        }
        match self.schemas.get(&inner.id) {
            Some((known, outer)) if Arc::ptr_eq(known, inner) => outer.clone(),
            _ => {
                let outer = prefix.outer_schema(inner);
                self.schemas.insert(inner.id.clone(), (inner.clone(), outer.clone()));
                outer
            }
        }
    }

    /// A partition may be found within a step, and give changes in that same step.
    pub fn partition(&mut self, own: u32) -> u32 {
        while self.partitions.len() <= own as usize {
            self.partitions.push(self.next_partition);
            self.next_partition += 1;
        }
        self.partitions[own as usize]
    }
}

pub struct Relay<'a> {
    block: &'a SourceBlock,
    translation: &'a mut Translation,
    output: &'a mut dyn Output,
    pub has_emitted: bool,
    /// An error of the output, which is none of the source's.
    failure: Option<Error>,
}

impl<'a> Relay<'a> {
    pub fn new(block: &'a SourceBlock, translation: &'a mut Translation, output: &'a mut dyn Output) -> Self {
        Self { block, translation, output, has_emitted: false, failure: None }
    }

    /// Takes the outcome of the source's call that was given this relay.
    pub fn conclude<T>(self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            self.failure.unwrap_or_else(|| {
                *lock(&self.block.last_outage) = error.is_transient().then(|| error.clone());
                self.block.outer_error(error)
            })
        })
    }

    fn translate(&mut self, event: &mut Event) {
        let prefix = &self.block.prefix;
        *event.schema_mut() = self.translation.schema(prefix, event.schema());
        match event {
            Event::Renamed { to, .. } => *to = prefix.outer(to),
            Event::Changes(batch) if self.block.properties.has_partitions => {
                if let Changes::Logged(changes) = &mut batch.changes {
                    changes
                        .iter_mut()
                        .for_each(|change| change.partition = self.translation.partition(change.partition));
                }
            }
            _ => {}
        }
    }
}

#[async_trait]
impl Output for Relay<'_> {
    async fn emit(&mut self, mut event: Event) -> Result<()> {
        self.has_emitted = true;
        self.translate(&mut event);
        self.output.emit(event).await.inspect_err(|error| self.failure = Some(error.clone()))
    }

    async fn reject(&mut self, mut record: UnreadableRecord) -> Result<()> {
        self.has_emitted = true;
        record.table = self.block.prefix.outer(&record.table);
        self.output.reject(record).await.inspect_err(|error| self.failure = Some(error.clone()))
    }
}
