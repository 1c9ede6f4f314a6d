//! The data files that one origin writes for one commit. Small ones are closed side by side.
//!
//! **Invariant.** The files are listed in the order of their rows.
//!
//! **Crashes.** No checkpoint names them yet. So they are deleted after an error, and a crash leaves them as orphans.

use std::collections::VecDeque;

use arrow_array::RecordBatch;
use iceberg::spec::{DataContentType, DataFile, SchemaRef};
use pipeline_api::{Error, Result};
use tokio_util::task::AbortOnDropHandle;

use crate::concurrency::CONCURRENT_FILES;
use crate::format::{FileFactory, ParquetFile, Partition};
use crate::storage::discard_on_drop;

/// A larger file is closed before the next is begun.
const SMALL_FILE_BYTES: u64 = 512 << 10;

pub struct DataFiles {
    factory: FileFactory,
    /// The origin's label in the names of files.
    label: Option<String>,
    schema: SchemaRef,
    /// The partition that rows go to.
    partition: Partition,
    open: Option<ParquetFile>,
    closing: VecDeque<AbortOnDropHandle<Result<Option<DataFile>>>>,
    closed: Vec<DataFile>,
    /// How many rows all those files have.
    pub rows: u64,
}

impl DataFiles {
    pub fn new(factory: FileFactory, label: Option<String>, schema: SchemaRef, partition: Partition) -> Self {
        Self { factory, label, schema, partition, open: None, closing: VecDeque::new(), closed: Vec::new(), rows: 0 }
    }

    pub fn has_open_file(&self) -> bool {
        self.open.is_some()
    }

    pub async fn begin_partition(&mut self, partition: Partition) -> Result<()> {
        if partition != self.partition {
            self.begin_closing().await?;
            self.partition = partition;
        }
        Ok(())
    }

    pub async fn append(&mut self, rows: &RecordBatch) -> Result<()> {
        if self.open.as_ref().is_some_and(|file| !file.can_take(rows)) {
            self.begin_closing().await?;
        }
        let file = self.open.get_or_insert_with(|| {
            let path = self.factory.new_data_path(self.label.as_deref(), "parquet");
            ParquetFile::new(&self.factory, path, self.schema.clone())
        });

        self.rows += rows.num_rows() as u64;
        file.write(rows).await?;
        if file.written_bytes() >= self.factory.target_bytes {
            self.begin_closing().await?;
        }
        Ok(())
    }

    /// Makes every row so far durable.
    pub async fn close(&mut self) -> Result<()> {
        self.begin_closing().await?;
        self.await_closing(0).await
    }

    /// Closes the files, and starts afresh.
    pub async fn finish(&mut self) -> Result<Vec<DataFile>> {
        self.close().await?;
        self.rows = 0;
        Ok(std::mem::take(&mut self.closed))
    }

    async fn begin_closing(&mut self) -> Result<()> {
        let Some(file) = self.open.take() else { return Ok(()) };
        let others = if file.written_bytes() <= SMALL_FILE_BYTES { CONCURRENT_FILES - 1 } else { 0 };
        let closing = tokio::spawn(file.close(DataContentType::Data, self.partition.clone()));
        self.closing.push_back(AbortOnDropHandle::new(closing));
        self.await_closing(others).await
    }

    async fn await_closing(&mut self, may_remain: usize) -> Result<()> {
        while self.closing.len() > may_remain
            && let Some(oldest) = self.closing.pop_front()
        {
            self.closed.extend(oldest.await.map_err(Error::task_failed)??);
        }
        Ok(())
    }
}

impl Drop for DataFiles {
    fn drop(&mut self) {
        for file in &self.closed {
            discard_on_drop(&self.factory.io, file.file_path());
        }
    }
}
