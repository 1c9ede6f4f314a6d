//! Fills in the large values that an update left alone, which the log omits unless the replica identity is FULL.
//!
//! **Invariant.** A change gets a value only if its row had that value in its transaction. Otherwise it gets a placeholder
//! and is marked, and then a later change of its key follows, or the key is returned as [`ResolvedBatch::rereads`].
//!
//! A value comes from an earlier change of the same batch, or from the table. The table's is the right one if no later
//! change has written it. The row's `xmin` proves that at once for most changes, and the log ahead for the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::AHashMap;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_select::concat::concat_batches;
use arrow_select::interleave::interleave;
use pipeline_api::{
    Change, ChangeBatch, Changes, Column, ColumnBuilder, ColumnType, Error, Op, Result, TableSchema, text,
};
use pipeline_cdc::Key;

use crate::catalog::Table;
use crate::client::sql;
use crate::lsn::Lsn;
use crate::snapshot::{Selected, TableReader};
use crate::source::reread::Reread;
use crate::toast::{Lookahead, Outlook};
use crate::types::decode;

/// Debezium's word for a value that cannot be known.
const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// A piece's values are all read before it is emitted, so that no transaction stays open while a sink is slow.
const PIECE_BYTES: usize = 8 << 20;
const FIRST_PIECE_HOLES: usize = 256;

pub struct IncompleteRow {
    pub change: usize,
    pub columns: Vec<usize>,
    /// See [`crate::source::changes::key_digest`].
    pub key: u64,
}

/// Where one missing value is to be had.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// An earlier row of the batch.
    Batch(usize),
    Table,
    /// A later change of the batch writes it.
    Nowhere,
}

/// A hole, with what its batch tells.
struct Gap {
    change: usize,
    digest: u64,
    key: Key,
    values: Vec<(usize, Origin)>,
    /// Of its key's last change in the batch.
    last_transaction: u32,
    is_last_of_key: bool,
}

impl Gap {
    fn needs_table(&self) -> bool {
        self.values.iter().any(|(_, origin)| *origin == Origin::Table)
    }
}

pub struct ResolvedBatch {
    pub batch: ChangeBatch,
    /// The rows whose last change so far has a placeholder, each with its key's digest.
    pub rereads: Vec<(u64, Reread)>,
}

/// Gives a batch back in pieces, because its values may be far larger than the log that it came from.
pub struct ToastResolver<'a> {
    reads: &'a TableReader,
    table: &'a Table,
    batch: ChangeBatch,
    gaps: Vec<Gap>,
    /// Every column that has a hole.
    columns: Vec<usize>,
    /// The transaction that the batch ends in, if it has more changes.
    open_transaction: Option<u32>,
    next_gap: usize,
    piece_holes: usize,
    /// The table has been altered so that the values cannot be read.
    pub is_stale: bool,
}

impl<'a> ToastResolver<'a> {
    pub fn new(
        reads: &'a TableReader,
        table: &'a Table,
        batch: ChangeBatch,
        holes: &[IncompleteRow],
        open_transaction: Option<u32>,
    ) -> Self {
        let columns: BTreeSet<usize> = holes.iter().flat_map(|hole| hole.columns.iter().copied()).collect();
        let columns = Vec::from_iter(columns);
        let gaps = find_gaps(&batch, holes, &columns);
        let piece_holes = FIRST_PIECE_HOLES;
        Self { reads, table, batch, gaps, columns, open_transaction, next_gap: 0, piece_holes, is_stale: false }
    }

    pub async fn next(&mut self, lookahead: Option<&mut Lookahead<'_>>) -> Result<Option<ResolvedBatch>> {
        if self.next_gap == self.gaps.len() {
            return Ok(None);
        }
        let (count, fetched) = self.fetch_piece().await?;
        let gaps = &self.gaps[self.next_gap..self.next_gap + count];
        let mut row_numbers = 0..;
        let rows: Vec<Option<usize>> = gaps
            .iter()
            .map(|gap| fetched.as_ref().filter(|_| gap.needs_table()).and_then(|_| row_numbers.next()))
            .collect();
        let writer = |row: Option<usize>| {
            let writers = fetched.as_ref()?.column(self.columns.len()).as_primitive::<Int64Type>();
            row.filter(|row| writers.is_valid(*row)).map(|row| writers.value(row) as u32)
        };

        let is_doubtful = |gap: &Gap, row: Option<usize>| {
            writer(row).is_some_and(|writer| writer != gap.last_transaction || Some(writer) == self.open_transaction)
        };
        let doubtful: BTreeSet<u64> =
            gaps.iter().zip(&rows).filter(|(gap, row)| is_doubtful(gap, **row)).map(|(gap, _)| gap.digest).collect();
        let mark = if doubtful.is_empty() { Lsn::default() } else { self.reads.mark_log().await? };
        let outlook = match lookahead.filter(|_| !doubtful.is_empty()) {
            Some(lookahead) => lookahead.scan(self.table, &doubtful, mark).await?,
            None => Outlook::default(),
        };

        let mut rereads = Vec::new();
        let mut picks = Vec::new();
        for (gap, row) in gaps.iter().zip(rows) {
            let later = outlook.keys.get(&gap.digest);
            let last_transaction = later.and_then(|later| later.last_transaction).unwrap_or(gap.last_transaction);
            let has_seen_all = outlook.is_complete || writer(row) == Some(last_transaction);
            if let Some(writer) = writer(row).filter(|_| !has_seen_all && gap.is_last_of_key && later.is_none()) {
                let key = gap.key.clone();
                let transaction = gap.last_transaction;
                rereads.push((gap.digest, Reread { key, writer, transaction, mark }));
            }
            for &(column, origin) in &gap.values {
                let is_unwritten = has_seen_all && later.is_none_or(|later| !later.written.contains(&column));
                let pick = match origin {
                    Origin::Batch(earlier) => Pick::Batch(earlier),
                    Origin::Table if is_unwritten => row.map_or(Pick::Placeholder, Pick::Fetched),
                    Origin::Table | Origin::Nowhere => Pick::Placeholder,
                };
                picks.push((gap.change, column, pick));
            }
        }
        let batch = self.assemble(count, fetched.as_ref(), &picks)?;
        self.next_gap += count;
        Ok(Some(ResolvedBatch { batch, rereads }))
    }

    /// How many gaps the next piece has, and a row for each of them that needs the table.
    async fn fetch_piece(&mut self) -> Result<(usize, Option<RecordBatch>)> {
        let mut copied_bytes = 0;
        let fits = |gap: &&Gap| {
            let has_room = copied_bytes < PIECE_BYTES;
            for &(column, origin) in &gap.values {
                if let Origin::Batch(row) = origin {
                    let value = self.batch.rows.column(column).slice(row, 1);
                    copied_bytes += value.to_data().get_slice_memory_size().unwrap_or(0);
                }
            }
            has_room
        };
        let gaps: Vec<&Gap> = self.gaps[self.next_gap..].iter().take(self.piece_holes).take_while(fits).collect();
        let wanted: Vec<&Gap> = gaps.iter().copied().filter(|gap| gap.needs_table()).collect();
        if wanted.is_empty() || self.is_stale {
            return Ok((gaps.len(), None));
        }
        let keys = wanted.iter().map(|gap| (&gap.key, gap.last_transaction)).collect();
        let Some(fetched) = fetch(self.reads, self.table, &self.columns, keys).await? else {
            self.is_stale = true;
            return Ok((gaps.len(), None));
        };
        let bytes_per_row = fetched.get_array_memory_size() / fetched.num_rows().max(1);
        self.piece_holes = (PIECE_BYTES / 2 / bytes_per_row.max(1)).max(1);
        let end = wanted.get(fetched.num_rows()).map_or(usize::MAX, |unfetched| unfetched.change);
        Ok((gaps.iter().take_while(|gap| gap.change < end).count(), Some(fetched)))
    }

    /// The changes up to the last of the next `count` gaps, or to the batch's end.
    fn assemble(
        &self,
        count: usize,
        fetched: Option<&RecordBatch>,
        picks: &[(usize, usize, Pick)],
    ) -> Result<ChangeBatch> {
        let start = self.next_gap.checked_sub(1).map_or(0, |previous| self.gaps[previous].change + 1);
        let end = match self.next_gap + count {
            end if end == self.gaps.len() => self.batch.len(),
            end => self.gaps[end - 1].change + 1,
        };
        let mut piece = self.batch.filter(|change| (start..end).contains(&change))?;
        let Changes::Logged(changes) = &mut piece.changes else { return Ok(piece) };
        let mut arrays = piece.rows.columns().to_vec();
        for (ordinal, &column) in self.columns.iter().enumerate() {
            let placeholder = placeholder(&piece.schema.columns[column].ty)?;
            let fetched = fetched.map_or(&placeholder, |fetched| fetched.column(ordinal));
            let mut indices: Vec<_> = (0..piece.rows.num_rows()).map(|row| (0, row)).collect();
            for &(change, _, pick) in picks.iter().filter(|(_, picked, _)| *picked == column) {
                let change = &mut changes[change - start];
                indices[change.key_row()] = match pick {
                    Pick::Batch(row) => (1, row),
                    Pick::Fetched(row) if fetched.is_valid(row) => (2, row),
                    Pick::Fetched(_) | Pick::Placeholder => {
                        change.unknown_columns |= Change::column_bit(column);
                        (3, 0)
                    }
                };
            }
            let sources = [&*arrays[column], &**self.batch.rows.column(column), &**fetched, &*placeholder];
            arrays[column] = interleave(&sources, &indices)?;
        }
        piece.rows = RecordBatch::try_new(piece.rows.schema(), arrays)?;
        Ok(piece)
    }
}

/// The values and the `xmin` of the first of these rows, as many as fit in a piece. Each key comes with its last
/// logged transaction. `None` if the table has been altered.
pub async fn fetch(
    reads: &TableReader,
    table: &Table,
    wanted_columns: &[usize],
    keys: Vec<(&Key, u32)>,
) -> Result<Option<RecordBatch>> {
    let schema = &table.schema;
    let wanted =
        keys.iter().enumerate().map(|(ordinal, (key, _))| format!("({ordinal}, {})", table.literals(&schema.key, key)));
    let query = format!(
        "SELECT found.* FROM (SELECT * FROM (VALUES {}) wanted ORDER BY column1) wanted \
             LEFT JOIN LATERAL (SELECT {}, t.xmin FROM {} t WHERE ({}) = ({}) LIMIT 1) found ON true ORDER BY wanted.column1",
        sql::list(wanted),
        table.column_names(wanted_columns),
        table.sql_name(),
        table.column_names(&schema.key),
        sql::list((0..schema.key.len()).map(|part| format!("wanted.column{}", part + 2))),
    );
    let mut columns: Vec<Column> = wanted_columns.iter().map(|&index| schema.columns[index].clone()).collect();
    columns.push(Column::new(0, "xmin", ColumnType::Int64, true));
    let layout = Arc::new(TableSchema { id: schema.id.clone(), columns, key: Vec::new() });
    let mut logged: Vec<u64> = keys.iter().map(|(_, transaction)| u64::from(*transaction)).collect();
    logged.dedup();
    let needed = Vec::from_iter(BTreeSet::from_iter([wanted_columns, &schema.key].concat()));
    loop {
        let Some(view) = reads.open_view(table, &needed, &logged).await? else { return Ok(None) };
        let mut selection = view.select(query.clone(), layout.clone())?;
        let mut batches = Vec::new();
        let mut bytes = 0;
        while bytes < PIECE_BYTES {
            match selection.next().await? {
                Some(Selected::Rows(rows)) => {
                    bytes += rows.get_array_memory_size();
                    batches.push(rows);
                }
                Some(Selected::UnreadableRecord(row)) => {
                    return Err(crate::types::encoding::unreadable_large_value(&row));
                }
                None => break,
            }
        }
        if !batches.is_empty() {
            return Ok(Some(concat_batches(&layout.arrow(), &batches)?));
        }
    }
}

#[derive(Clone, Copy)]
enum Pick {
    Batch(usize),
    Fetched(usize),
    Placeholder,
}

/// Finds for each missing value the earlier change that has it, or the later change that overwrites it.
fn find_gaps(batch: &ChangeBatch, holes: &[IncompleteRow], columns: &[usize]) -> Vec<Gap> {
    let changes: Vec<Change> = batch.iter().collect();
    let keys: Vec<Key> = changes.iter().map(|change| text::key(&batch.schema, &batch.rows, change.key_row())).collect();
    let mut missing: Vec<&[usize]> = vec![&[]; changes.len()];
    for hole in holes {
        missing[hole.change] = &hole.columns;
    }

    // By key and column, the last row that has the value, and the last change that writes it.
    let mut last_rows: AHashMap<(&Key, usize), usize> = AHashMap::new();
    let mut last_writes: AHashMap<(&Key, usize), usize> = AHashMap::new();
    let mut last_changes: AHashMap<&Key, usize> = AHashMap::new();
    let mut earlier_rows: AHashMap<(usize, usize), usize> = AHashMap::new();
    for (index, (change, key)) in changes.iter().zip(&keys).enumerate() {
        last_changes.insert(key, index);
        // An update of the key is a delete and an insert, and the insert has the values of the deleted row.
        let former_key = if change.moves_key && change.op == Op::Insert { &keys[index.saturating_sub(1)] } else { key };
        for &column in columns {
            let is_missing = missing[index].contains(&column);
            let row = if is_missing {
                last_rows.get(&(former_key, column)).copied()
            } else {
                change.new.map(|row| row as usize)
            };
            if !is_missing || change.op == Op::Insert {
                last_writes.insert((key, column), index);
            }
            match row {
                Some(row) => {
                    last_rows.insert((key, column), row);
                    earlier_rows.insert((index, column), row);
                }
                None if change.op == Op::Insert => drop(last_rows.remove(&(key, column))),
                None => {}
            }
        }
    }

    let gap = |hole: &IncompleteRow| {
        let key = &keys[hole.change];
        let origin = |column: usize| match earlier_rows.get(&(hole.change, column)) {
            Some(row) => Origin::Batch(*row),
            None if last_writes.get(&(key, column)).is_some_and(|write| *write > hole.change) => Origin::Nowhere,
            None => Origin::Table,
        };
        let last_change = last_changes.get(key).copied().unwrap_or(hole.change);
        Gap {
            change: hole.change,
            digest: hole.key,
            key: key.clone(),
            values: hole.columns.iter().map(|&column| (column, origin(column))).collect(),
            last_transaction: changes[last_change].transaction as u32,
            is_last_of_key: last_change == hole.change,
        }
    };
    holes.iter().map(gap).collect()
}

/// One row.
fn placeholder(ty: &ColumnType) -> Result<ArrayRef> {
    let text = match ty {
        ColumnType::Text => PLACEHOLDER.to_owned(),
        ColumnType::Bytes => format!("\\x{}", hex::encode(PLACEHOLDER)),
        ColumnType::Array(element) if **element == ColumnType::Text => format!("{{{PLACEHOLDER}}}"),
        ColumnType::Array(_) => "{}".to_owned(),
        // Of the other types, only a decimal is ever stored out of line.
        _ => "NaN".to_owned(),
    };
    let mut column = ColumnBuilder::new(ty);
    decode::push(&mut column, Some(text.as_bytes())).map_err(Error::fatal)?;
    column.finish()
}
