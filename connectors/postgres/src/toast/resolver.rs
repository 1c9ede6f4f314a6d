//! Decides what each missing TOAST value of a batch becomes.
//!
//! **Invariant.** A change gets a value only if its row had that value in the change's transaction. Otherwise it gets a
//! placeholder and is flagged. Then either a later change of its key follows, or the key is among the
//! [`ResolvedBatch::rereads`].
//!
//! A value comes from an earlier change of the same batch, or from the table. The table's value is the right one if no
//! later change has written it. For most changes the row's `xmin` proves that at once, and the log ahead does for the rest.

use std::collections::BTreeSet;
use std::ops::Range;

use arrow_array::Array;
use pipeline_api::{ChangeBatch, Result};

use super::assemble::{Substitute, Substitution, assemble};
use super::fetch::{FetchedRows, MAX_FETCH_BYTES, WantedRow, fetch};
use super::lookahead::{LogAhead, Lookahead};
use super::plan::{IncompleteRow, RowPlan, ValueSource, plan_rows};
use crate::catalog::Table;
use crate::lsn::Lsn;
use crate::snapshot::TableReader;
use crate::state::Reread;

/// How many incomplete rows the first piece may have. Later pieces go by the size of the rows that were fetched.
const FIRST_PIECE_ROWS: usize = 256;

/// A piece of a batch, in which no value is missing.
pub struct ResolvedBatch {
    pub batch: ChangeBatch,
    /// The rows whose last change so far has a placeholder.
    pub rereads: Vec<NewReread>,
}

pub struct NewReread {
    pub key_digest: u64,
    pub row: Reread,
}

/// Gives a batch back in pieces, because its values may be far larger than the log that it came from.
pub struct ToastResolver<'a> {
    reader: &'a TableReader,
    table: &'a Table,
    batch: ChangeBatch,
    /// There is one plan for each incomplete row, in the order of the batch.
    plans: Vec<RowPlan>,
    /// Every column that some row lacks.
    columns: Vec<usize>,
    /// The transaction that the batch ends in, if that has more changes to come.
    open_transaction: Option<u32>,
    /// The index of the first plan that has not been given back.
    next_plan: usize,
    max_piece_rows: usize,
    /// The table has been altered so that its values cannot be read. It needs a re-snapshot.
    pub is_stale: bool,
}

/// The incomplete rows that are resolved together.
struct Piece {
    /// The indexes of their plans.
    plans: Range<usize>,
    /// This has a row for each of those plans that needs the table. It is `None` if none does, or if the table is stale.
    fetched: Option<FetchedRows>,
}

/// An incomplete row, with what the table has for its key.
struct Lookup<'a> {
    plan: &'a RowPlan,
    /// The index of its row among the fetched rows.
    fetched_row: Option<usize>,
    /// The transaction that wrote that row.
    writer: Option<u32>,
}

impl<'a> ToastResolver<'a> {
    pub fn new(
        reader: &'a TableReader,
        table: &'a Table,
        batch: ChangeBatch,
        incomplete: &[IncompleteRow],
        open_transaction: Option<u32>,
    ) -> Self {
        let columns: BTreeSet<usize> = incomplete.iter().flat_map(|row| row.columns.iter().copied()).collect();
        let columns = Vec::from_iter(columns);
        let plans = plan_rows(&batch, incomplete, &columns);
        Self {
            reader,
            table,
            batch,
            plans,
            columns,
            open_transaction,
            next_plan: 0,
            max_piece_rows: FIRST_PIECE_ROWS,
            is_stale: false,
        }
    }

    /// Resolves the next piece. Without a `lookahead`, every fetched value that `xmin` does not prove becomes a placeholder.
    pub async fn next(&mut self, lookahead: Option<&mut Lookahead<'_>>) -> Result<Option<ResolvedBatch>> {
        if self.next_plan == self.plans.len() {
            return Ok(None);
        }
        let piece = self.fetch_piece().await?;
        let lookups = self.lookups(&piece);

        let doubtful_keys: BTreeSet<u64> =
            lookups.iter().filter(|lookup| self.is_doubtful(lookup)).map(|lookup| lookup.plan.key_digest).collect();
        let mut mark = Lsn::default();
        let mut log_ahead = LogAhead::default();
        if !doubtful_keys.is_empty() {
            mark = self.reader.mark_log().await?;
            if let Some(lookahead) = lookahead {
                log_ahead = lookahead.scan(self.table, &doubtful_keys, mark).await?;
            }
        }

        let mut substitutions = Vec::new();
        let mut rereads = Vec::new();
        for lookup in &lookups {
            substitutions.extend(lookup.substitutions(&log_ahead));
            if let Some(row) = lookup.reread(&log_ahead, mark) {
                rereads.push(NewReread { key_digest: lookup.plan.key_digest, row });
            }
        }
        tracing::trace!(
            "resolved the TOAST values of {} rows of {}; {} of them may be read again",
            lookups.len(),
            self.table.schema.id,
            rereads.len()
        );

        let changes = self.changes_of(&piece);
        let batch = assemble(&self.batch, changes, &self.columns, piece.fetched.as_ref(), &substitutions)?;
        self.next_plan = piece.plans.end;
        Ok(Some(ResolvedBatch { batch, rereads }))
    }

    /// Chooses the rows of the next piece, and reads what they need from the table.
    async fn fetch_piece(&mut self) -> Result<Piece> {
        let start = self.next_plan;
        let end = start + self.count_plans_that_fit();
        let needing_table: Vec<usize> = (start..end).filter(|&index| self.plans[index].needs_table()).collect();
        if needing_table.is_empty() || self.is_stale {
            return Ok(Piece { plans: start..end, fetched: None });
        }

        let wanted: Vec<WantedRow> = needing_table
            .iter()
            .map(|&index| &self.plans[index])
            .map(|plan| WantedRow { key: &plan.key, transaction: plan.last_transaction })
            .collect();
        let Some(fetched) = fetch(self.reader, self.table, &self.columns, &wanted).await? else {
            self.is_stale = true;
            return Ok(Piece { plans: start..end, fetched: None });
        };

        let fetched_rows = fetched.rows.num_rows();
        let bytes_per_row = fetched.rows.get_array_memory_size() / fetched_rows.max(1);
        self.max_piece_rows = (MAX_FETCH_BYTES / 2 / bytes_per_row.max(1)).max(1);

        // If the fetch has stopped early, the piece ends before the first row that it lacks.
        let end = needing_table.get(fetched_rows).copied().unwrap_or(end);
        Ok(Piece { plans: start..end, fetched: Some(fetched) })
    }

    /// How many of the next plans a piece may have. The values that it copies within the batch take memory too.
    fn count_plans_that_fit(&self) -> usize {
        let mut count = 0;
        let mut copied_bytes = 0;
        for plan in self.plans[self.next_plan..].iter().take(self.max_piece_rows) {
            if copied_bytes >= MAX_FETCH_BYTES {
                break;
            }
            count += 1;
            for missing in &plan.values {
                if let ValueSource::Batch(row) = missing.source {
                    let value = self.batch.rows.column(missing.column).slice(row, 1);
                    copied_bytes += value.to_data().get_slice_memory_size().unwrap_or(0);
                }
            }
        }
        count
    }

    fn lookups(&self, piece: &Piece) -> Vec<Lookup<'_>> {
        let mut lookups = Vec::new();
        let mut next_row = 0;
        for plan in &self.plans[piece.plans.clone()] {
            match &piece.fetched {
                Some(fetched) if plan.needs_table() => {
                    lookups.push(Lookup { plan, fetched_row: Some(next_row), writer: fetched.writer(next_row) });
                    next_row += 1;
                }
                _ => lookups.push(Lookup { plan, fetched_row: None, writer: None }),
            }
        }
        lookups
    }

    /// Whether the fetched row may have been written by a change that comes after the batch.
    fn is_doubtful(&self, lookup: &Lookup) -> bool {
        let Some(writer) = lookup.writer else { return false };
        writer != lookup.plan.last_transaction || Some(writer) == self.open_transaction
    }

    /// The indexes of a piece's changes. They go up to its last incomplete row, or for the last piece to the batch's end.
    fn changes_of(&self, piece: &Piece) -> Range<usize> {
        let plans = &piece.plans;
        let start = if plans.start == 0 { 0 } else { self.plans[plans.start - 1].change + 1 };
        let end = if plans.end == self.plans.len() { self.batch.len() } else { self.plans[plans.end - 1].change + 1 };
        start..end
    }
}

impl Lookup<'_> {
    /// Whether we have seen every change of the key, up to the one that wrote the fetched row.
    fn has_seen_all_changes(&self, log_ahead: &LogAhead) -> bool {
        let later = log_ahead.keys.get(&self.plan.key_digest);
        let last_transaction = later.and_then(|later| later.last_transaction).unwrap_or(self.plan.last_transaction);
        log_ahead.is_complete || self.writer == Some(last_transaction)
    }

    fn substitutions(&self, log_ahead: &LogAhead) -> impl Iterator<Item = Substitution> {
        let has_seen_all = self.has_seen_all_changes(log_ahead);
        let later = log_ahead.keys.get(&self.plan.key_digest);
        self.plan.values.iter().map(move |missing| {
            let is_unchanged = has_seen_all && later.is_none_or(|later| !later.written.contains(&missing.column));
            let value = match (missing.source, self.fetched_row) {
                (ValueSource::Batch(row), _) => Substitute::Batch(row),
                (ValueSource::Table, Some(row)) if is_unchanged => Substitute::Fetched(row),
                (ValueSource::Table | ValueSource::Overwritten, _) => Substitute::Placeholder,
            };
            Substitution { change: self.plan.change, column: missing.column, value }
        })
    }

    /// A row must be listed for a re-read if it gets a placeholder and no later change of its key is known.
    fn reread(&self, log_ahead: &LogAhead, mark: Lsn) -> Option<Reread> {
        let writer = self.writer?;
        let has_later_change = !self.plan.is_last_of_key || log_ahead.keys.contains_key(&self.plan.key_digest);
        if has_later_change || self.has_seen_all_changes(log_ahead) {
            return None;
        }
        Some(Reread { key: self.plan.key.clone(), writer, transaction: self.plan.last_transaction, mark })
    }
}
