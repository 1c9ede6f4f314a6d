//! The queries of a snapshot, which walk the index on `_id`.
//!
//! **Invariant.** A read sees every write that the stream has shown, and none that an election can undo.
//!
//! A read needs no single view: an `_id` never changes, so the index gives each unchanged document once, and the
//! snapshot replaces the changed ones by what the stream shows.
//!
//! Ranges are the index bounds `min` and `max`, because `$gt` and `$lte` match only values of their operand's type.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::BooleanArray;
use arrow_select::filter::filter_record_batch;
use async_trait::async_trait;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, Document, RawDocument, doc};
use pipeline_api::{Change, Code, Error, Result, RowSet, TableId, TableSchema, lock, now_micros};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};

use crate::catalog::database_of;
use crate::client::{ClusterTime, Connection, Cursor, bad_reply};
use crate::document::{ID, RowDecoder};
use crate::table::Table;

const BATCH_BYTES: usize = 1 << 20;
/// A read's failed documents wait in memory. Past this size, only their keys and causes do.
const MAX_REJECTED_BYTES: usize = 4 << 20;
/// A range has no upper end where its boundary would be an `_id` that does not fit, and only rows make a read stop.
const MAX_REJECTED_DOCUMENTS: usize = 100_000;
/// The keys of one command take at most about this much, which is far below the server's limit of 16 MiB.
const LOCATE_BYTES: usize = 1 << 20;
/// After this pause, the stream has probably shown what has become of a collection that a read did not find.
const STALE_PAUSE: Duration = Duration::from_millis(200);

pub struct CollectionReader {
    connection: Connection,
    tables: Mutex<HashMap<TableId, Arc<Table>>>,
    /// A [`ClusterTime`] that every read must see. A new primary may not know yet that a majority has it.
    least_time: AtomicU64,
}

impl CollectionReader {
    pub fn new(connection: Connection) -> Self {
        Self { connection, tables: Mutex::default(), least_time: AtomicU64::new(0) }
    }

    /// An entry of the oplog that the latest snapshot has seen, if one has begun in this run.
    pub fn seen_entry(&self) -> Option<ClusterTime> {
        Some(self.least_time.load(Ordering::Relaxed)).filter(|time| *time > 0).map(ClusterTime)
    }

    pub fn register(&self, table: Arc<Table>) {
        lock(&self.tables).insert(table.id().clone(), table);
    }

    /// `None` if the table has changed since the call was made.
    fn table(&self, schema: &TableSchema) -> Option<Arc<Table>> {
        lock(&self.tables).get(&schema.id).filter(|table| *table.schema == *schema).cloned()
    }

    /// Gives the rows of a range, and returns a time after which the replies hold nothing.
    async fn read_range(
        &self,
        table: &Table,
        range: &KeyRange,
        least_time: ClusterTime,
        sink: &mut dyn RowSink,
    ) -> Result<ClusterTime> {
        let bounds = Bounds::of(table, range)?;
        let mut read =
            Read { table, decoder: table.decoder(), part: range.part.as_ref(), sink, rejected: 0, rejected_bytes: 0 };
        let mut end = least_time;
        for mut command in bounds.queries(table) {
            command.insert("readConcern", doc! { "level": "majority", "afterClusterTime": least_time });
            let mut cursor = Cursor::open(&self.connection, database_of(table.id()), command).await?;
            while let Some(batch) = cursor.next().await? {
                end = end.max(batch.operation_time()?);
                if !read.add(&batch.documents()?)? {
                    cursor.close().await;
                    return Ok(end);
                }
            }
        }
        Ok(end)
    }

    /// Has the server count, for each key, the boundaries below it.
    async fn count_below(&self, table: &Table, boundaries: &[Bson], keys: &[Bson]) -> Result<Vec<usize>> {
        let below = doc! { "input": { "$literal": boundaries }, "cond": { "$lt": ["$$this", "$$key"] } };
        let counts = doc! { "input": { "$literal": keys }, "as": "key", "in": { "$size": { "$filter": below } } };
        let stages = vec![doc! { "$documents": [{}] }, doc! { "$project": { "counts": { "$map": counts } } }];
        let mut command = doc! { "aggregate": 1, "pipeline": stages, "cursor": {} };
        if let Some(collation) = &table.collation {
            command.insert("collation", collation);
        }

        let results = Cursor::read_all(&self.connection, database_of(table.id()), command).await?;
        let result = results.first().ok_or_else(|| bad_reply("a comparison of keys has no result"))?;
        let counts = result.get_array("counts").map_err(bad_reply)?.into_iter().flatten();
        Ok(counts.filter_map(|count| count.as_i32()?.try_into().ok()).collect())
    }
}

#[async_trait]
impl Database for CollectionReader {
    async fn await_writers(&self, _: &TableSchema) -> Result<()> {
        self.least_time.fetch_max(self.connection.head().await?.0, Ordering::Relaxed);
        Ok(())
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let Some(table) = self.table(schema) else { return Ok(None) };
        let Some(mut command) = Bounds::of(&table, range)?.index_scan(&table) else { return Ok(None) };
        // `min` takes its own key in, so at least one must be skipped.
        let skip = if range.after.is_some() { rows } else { rows.saturating_sub(1) };
        command.extend(doc! { "projection": { ID: 1 }, "skip": skip as i64, "limit": 1 });
        match Cursor::read_all(&self.connection, database_of(table.id()), command).await {
            Ok(found) => Ok(found.first().and_then(|document| table.decoder().key_of(document)).map(|key| vec![key])),
            Err(error) if error.code() == Code::Conflict => Ok(None),
            Err(error) => Err(error.of_table(table.id())),
        }
    }

    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        if let Some(table) = self.table(schema) {
            let least_time = logged.iter().copied().fold(self.least_time.load(Ordering::Relaxed), u64::max);
            match self.read_range(&table, range, ClusterTime(least_time).max(table.since), rows).await {
                Ok(end) => return Ok(Some(ReadEnd { position: end.next().0, view: String::new() })),
                Err(error) if error.code() == Code::Conflict => {
                    tracing::debug!("a read of {} is stale: {error}", schema.id)
                }
                Err(error) => return Err(error.of_table(table.id())),
            }
        }
        tokio::time::sleep(STALE_PAUSE).await;
        Ok(None)
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let unknown = || Error::new(Code::Internal, format!("{} has changes but is not captured", schema.id));
        let table = self.table(schema).ok_or_else(unknown)?;
        let boundaries = boundaries.iter().map(|key| parse_key(&table, key)).collect::<Result<Vec<_>>>()?;

        let longest_key = keys.iter().flatten().map(String::len).max().unwrap_or(0);
        let mut indexes = Vec::new();
        for keys in keys.chunks(LOCATE_BYTES.div_ceil(longest_key + 1).min(10_000)) {
            let keys = keys.iter().map(|key| parse_key(&table, key)).collect::<Result<Vec<_>>>()?;
            indexes.extend(self.count_below(&table, &boundaries, &keys).await?);
        }
        Ok(indexes)
    }

    fn unseen(&self, _: &ReadEnd, _: &[Change]) -> Result<Vec<bool>> {
        Err(Error::new(Code::Internal, "a collection was taken for a table with no key"))
    }
}

fn parse_key(table: &Table, key: &Key) -> Result<Bson> {
    key.first().and_then(|text| table.form.id_type.parse(text)).ok_or_else(|| {
        let message = format!("an `_id` of {} cannot be sent back to the server as the end of a range", table.id());
        Error::new(Code::UnsupportedTable, message).of_table(table.id())
    })
}

/// A query that fails if another collection has taken the table's name.
fn find(table: &Table) -> Document {
    let uuid = Binary { subtype: BinarySubtype::Uuid, bytes: table.uuid.as_bytes().to_vec() };
    doc! { "find": table.id().name(), "collectionUUID": uuid }
}

/// A range of keys. Even MinKey and MaxKey can be an `_id`.
struct Bounds {
    after: Option<Bson>,
    through: Bson,
}

impl Bounds {
    fn of(table: &Table, range: &KeyRange) -> Result<Self> {
        let parse = |key: &Option<Key>| key.as_ref().map(|key| parse_key(table, key)).transpose();
        Ok(Self { after: parse(&range.after)?, through: parse(&range.through)?.unwrap_or(Bson::MaxKey) })
    }

    /// The query for the keys from `after` on and below `through`, in their order. The server refuses equal bounds.
    fn index_scan(&self, table: &Table) -> Option<Document> {
        let least = self.after.as_ref().unwrap_or(&Bson::MinKey);
        let mut command = find(table);
        command.extend(doc! { "hint": { ID: 1 }, "min": { ID: least }, "max": { ID: &self.through } });
        (*least != self.through).then_some(command)
    }

    /// The queries for exactly the range's documents, in the order of their keys.
    fn queries(&self, table: &Table) -> Vec<Document> {
        if self.after.as_ref() == Some(&self.through) {
            return Vec::new();
        }
        let mut inside = self.index_scan(table);
        if let (Some(inside), Some(after)) = (&mut inside, &self.after) {
            inside.insert("filter", doc! { ID: { "$ne": after } });
        }
        let mut last = find(table);
        last.insert("filter", doc! { ID: { "$eq": &self.through } });
        inside.into_iter().chain([last]).collect()
    }
}

/// Decodes the documents of one read.
struct Read<'a> {
    table: &'a Table,
    decoder: RowDecoder,
    part: Option<&'a RowSet>,
    sink: &'a mut dyn RowSink,
    rejected: usize,
    rejected_bytes: usize,
}

impl Read<'_> {
    /// Returns whether the sink wants more.
    fn add(&mut self, documents: &[&RawDocument]) -> Result<bool> {
        let mut is_row = Vec::new();
        let mut bytes = 0;
        for document in documents {
            is_row.push(self.decode(document)?);
            bytes += document.as_bytes().len();
            if bytes >= BATCH_BYTES {
                bytes = 0;
                if !self.hand_over(std::mem::take(&mut is_row))? {
                    return Ok(false);
                }
            }
        }
        self.hand_over(is_row)
    }

    fn decode(&mut self, document: &RawDocument) -> Result<bool> {
        let Err(misfit) = self.decoder.push(document) else { return Ok(true) };
        let mut rejected = self.decoder.describe(document, misfit, Change { time: now_micros(), ..Change::default() });
        self.rejected += 1;
        if self.rejected > MAX_REJECTED_DOCUMENTS {
            let column = rejected.column.map(|name| format!(" in `{name}`")).unwrap_or_default();
            let message = format!(
                "over {MAX_REJECTED_DOCUMENTS} documents of one chunk of {} fail{column}: {}",
                rejected.table, rejected.cause
            );
            return Err(
                Error::new(Code::BadValue, message).with_fix("give it `columns` and an `id.type` that fit them")
            );
        }
        self.rejected_bytes += rejected.record.len();
        if self.rejected_bytes > MAX_REJECTED_BYTES {
            rejected.record = String::new();
        }
        self.sink.reject(rejected).map(|()| false)
    }

    fn hand_over(&mut self, mut is_wanted: Vec<bool>) -> Result<bool> {
        let rows = self.decoder.finish()?;
        if let Some(part) = self.part {
            for (row, is_wanted) in is_wanted.iter_mut().enumerate() {
                *is_wanted &= part.may_contain(&self.table.schema, &rows, row);
            }
        }
        let rows = filter_record_batch(&rows, &BooleanArray::from(is_wanted))?;
        if rows.num_rows() == 0 { Ok(true) } else { self.sink.accept(rows) }
    }
}
