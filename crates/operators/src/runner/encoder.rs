//! Evaluates an operator's expressions on a batch, and queues each change as an item.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, TimestampMicrosecondArray, new_null_array};
use pipeline_api::{Change, ChangeBatch, Op, Result, RowError, now_micros};
use pipeline_expressions::Compiled;
use pipeline_state::bytes::{digest, ordered, write_sized};

use super::input::InputPlan;
use super::queue::{Queue, flag};
use crate::cell::{self, CellUse, CellWriter, RowWriter};
use crate::failure::{Failure, missing_old_row, unstable_old_row};
use crate::operator::{ArgumentUse, InputSpec, Payload};
use crate::time::{BEGINNING, BatchTime, ChangeTime, EVENT_TIMES, TimeDomain};

/// The limit for a key, and for a value that becomes part of one. The store's keys are limited.
const MAX_KEY_BYTES: usize = 16 << 10;
/// A longer cell is replaced by its digest, unless its value matters.
const MAX_UNDIGESTED_BYTES: usize = 64;

/// Queues a batch's changes, and returns those that fail. `watermark` is the latest one that the queue has been given.
pub fn enqueue(
    plan: &InputPlan,
    batch: &ChangeBatch,
    time: &BatchTime,
    watermark: &mut i64,
    queue: &mut Queue,
) -> Result<Vec<Failure>> {
    let time = if plan.spec.time == Some(TimeDomain::Event) { time } else { &BatchTime::NONE };
    let padded = with_awaited_columns(plan, batch)?;
    let batch = padded.as_ref().unwrap_or(batch);
    let values = Values::evaluate(&plan.spec, batch)?;
    Ok(Encoder::new(plan, batch, time, &values).enqueue(watermark, queue))
}

/// Gives a batch NULL in the columns that the log has yet to bring. Returns `None` if there are none.
fn with_awaited_columns(plan: &InputPlan, batch: &ChangeBatch) -> Result<Option<ChangeBatch>> {
    let awaited = plan.schema.columns.get(batch.rows.num_columns()..).unwrap_or_default();
    if awaited.is_empty() {
        return Ok(None);
    }
    let nulls = awaited.iter().map(|column| new_null_array(&column.ty.arrow(), batch.rows.num_rows()));
    let columns = batch.rows.columns().iter().cloned().chain(nulls);
    let rows = RecordBatch::try_from_iter(plan.schema.names().zip(columns))?;
    Ok(Some(ChangeBatch { schema: plan.schema.clone(), rows, changes: batch.changes.clone() }))
}

/// What the expressions give for a batch.
struct Values {
    key: Vec<ArrayRef>,
    arguments: Vec<ArrayRef>,
    /// The error of each row for which an expression has failed.
    errors: BTreeMap<usize, RowError>,
}

impl Values {
    fn evaluate(spec: &InputSpec, batch: &ChangeBatch) -> Result<Self> {
        spec.clock.tick();
        let mut errors = BTreeMap::new();
        let mut evaluate = |name: &str, expression: &Compiled| -> Result<ArrayRef> {
            let evaluated = expression.evaluate(&batch.rows)?;
            for (row, cause) in evaluated.failures {
                errors.insert(row, RowError::new(row, name, cause));
            }
            Ok(evaluated.values)
        };

        let mut key = Vec::new();
        for part in &spec.key {
            key.push(evaluate(&part.name, &part.expression)?);
        }
        let mut arguments = Vec::new();
        for argument in spec.arguments() {
            arguments.push(evaluate(&argument.name, &argument.expression)?);
        }
        Ok(Self { key, arguments, errors })
    }
}

struct TimeColumn<'a> {
    name: &'a str,
    times: &'a TimestampMicrosecondArray,
}

/// Writes a [`Payload`].
enum PayloadWriter<'a> {
    Arguments { arguments: Vec<CellWriter<'a>>, primary_key: Option<RowWriter<'a>> },
    Row { identity: RowWriter<'a>, columns: RowWriter<'a> },
    Table { primary_key: Vec<CellWriter<'a>>, arguments: Vec<CellWriter<'a>>, columns: RowWriter<'a> },
}

impl<'a> PayloadWriter<'a> {
    fn new(plan: &InputPlan, batch: &'a ChangeBatch, values: &'a Values) -> Self {
        let schema = &plan.schema;
        let row_writer =
            |chosen: &[usize]| RowWriter::new(&schema.columns, batch.rows.columns(), chosen.iter().copied());
        let mut arguments = Vec::new();
        for (argument, array) in plan.spec.arguments().iter().zip(&values.arguments) {
            let cell_use = if argument.usage == ArgumentUse::Equality { CellUse::Key } else { CellUse::Value };
            arguments.push(CellWriter::new(&argument.expression.ty, array, cell_use));
        }
        match &plan.spec.payload {
            Payload::Arguments(_) => {
                Self::Arguments { arguments, primary_key: plan.spec.retracts.then(|| row_writer(&schema.key)) }
            }
            Payload::Table(payload) => {
                let key = schema.key.iter().filter(|_| payload.is_keyed);
                let cells = |&at: &usize| CellWriter::new(&schema.columns[at].ty, batch.rows.column(at), CellUse::Key);
                Self::Table {
                    primary_key: key.map(cells).collect(),
                    arguments,
                    columns: row_writer(&plan.stored_columns),
                }
            }
            Payload::Row { .. } => Self::Row {
                identity: row_writer(if plan.has_unique_key { &schema.key } else { &plan.stored_columns }),
                columns: row_writer(&plan.stored_columns),
            },
        }
    }

    /// Returns the name of an argument that is too long, if there is one.
    #[inline]
    fn write<'s>(&self, spec: &'s InputSpec, change: &Change, row: usize, out: &mut Vec<u8>) -> Option<&'s str> {
        match self {
            Self::Row { identity, columns } => {
                let start = out.len();
                identity.write(row, out);
                let identity = digest(&out[start..]);
                out.truncate(start);
                out.extend_from_slice(&identity);
                columns.write(row, out);
            }
            Self::Arguments { arguments, primary_key } => {
                let too_long = write_arguments(arguments, spec, row, out);
                if let Some(primary_key) = primary_key {
                    primary_key.write(row, out);
                }
                return too_long;
            }
            Self::Table { primary_key, arguments, columns } => {
                out.extend_from_slice(&transaction_of(change).to_be_bytes());
                write_sized(out, |out| {
                    let start = out.len();
                    primary_key.iter().for_each(|writer| writer.write(row, out));
                    digest_if_long(start, out);
                });
                let mut too_long = None;
                let length = write_sized(out, |out| too_long = write_arguments(arguments, spec, row, out));
                columns.write(row, out);
                // The arguments that rows are ranked by go into one key together.
                let mut ranks = spec.arguments().iter().filter(|argument| argument.usage == ArgumentUse::Rank);
                return too_long.or(ranks.next().filter(|_| length > 2 * MAX_KEY_BYTES).map(|rank| &*rank.name));
            }
        }
        None
    }
}

/// Returns the name of an argument that is too long, if there is one.
#[inline]
fn write_arguments<'s>(writers: &[CellWriter], spec: &'s InputSpec, row: usize, out: &mut Vec<u8>) -> Option<&'s str> {
    for (writer, argument) in writers.iter().zip(spec.arguments()) {
        let start = out.len();
        writer.write(row, out);
        if matches!(argument.usage, ArgumentUse::Presence | ArgumentUse::Equality) {
            digest_if_long(start, out);
        } else if out.len() - start > MAX_KEY_BYTES && (spec.retracts || argument.usage == ArgumentUse::Rank) {
            return Some(&argument.name);
        }
    }
    None
}

/// Replaces the cells from `start` on by the cell of their digest.
#[inline]
fn digest_if_long(start: usize, out: &mut Vec<u8>) {
    if out.len() - start > MAX_UNDIGESTED_BYTES {
        let digest = i128::from_be_bytes(digest(&out[start..]));
        out.truncate(start);
        cell::put_wide(digest, out);
    }
}

/// See [`crate::operator::TableRow::transaction`]. An operator's results have no position, and those that one change has
/// caused share its sequence number.
fn transaction_of(change: &Change) -> u64 {
    match change.op {
        Op::Read => 0,
        _ if change.position == 0 => !change.sequence,
        _ => change.position,
    }
}

#[derive(Clone, Copy)]
enum RowVersion {
    Old,
    New { watermark_before: i64 },
}

struct Encoder<'a> {
    plan: &'a InputPlan,
    batch: &'a ChangeBatch,
    time: &'a BatchTime<'a>,
    time_column: Option<TimeColumn<'a>>,
    errors: &'a BTreeMap<usize, RowError>,
    key: Vec<CellWriter<'a>>,
    payload: PayloadWriter<'a>,
    /// This writes all columns, if there is a late table.
    whole: Option<RowWriter<'a>>,
}

impl<'a> Encoder<'a> {
    fn new(plan: &'a InputPlan, batch: &'a ChangeBatch, time: &'a BatchTime<'a>, values: &'a Values) -> Self {
        let columns = &plan.schema.columns;
        let arrays = batch.rows.columns();
        let time_column = |index: usize| TimeColumn { name: &columns[index].name, times: arrays[index].as_primitive() };
        let mut key = Vec::new();
        for (part, array) in plan.spec.key.iter().zip(&values.key) {
            key.push(CellWriter::new(&part.expression.ty, array, CellUse::Key));
        }
        Self {
            plan,
            batch,
            time,
            time_column: time.column.map(time_column),
            errors: &values.errors,
            key,
            payload: PayloadWriter::new(plan, batch, values),
            whole: plan.late_table.as_ref().map(|_| RowWriter::new(columns, arrays, 0..columns.len())),
        }
    }

    fn enqueue(&self, watermark: &mut i64, queue: &mut Queue) -> Vec<Failure> {
        let spec = &self.plan.spec;
        let times = self.time.changes;
        let now = if spec.time == Some(TimeDomain::Processing) { now_micros().max(*watermark) } else { BEGINNING };
        let first_watermark = times.first().map_or(now, |first| first.watermark);
        if first_watermark > *watermark
            && let Some(change) = self.batch.iter().next()
        {
            *watermark = first_watermark;
            queue.push_watermark(change.sequence, first_watermark);
        }

        let mut failures = Vec::new();
        let mut rows = Vec::new();
        for (index, change) in self.batch.iter().enumerate().filter(|(_, change)| !change.precedes_read) {
            let time = times.get(index).copied().unwrap_or(ChangeTime::new(now, now));
            let watermark_before = *watermark;
            let next_watermark = times.get(index + 1).map_or(self.time.watermark_after, |next| next.watermark);
            *watermark = watermark_before.max(next_watermark);
            if let Some(error) = self.old_row_error(&change) {
                failures.push(Failure::new(self.batch, change, error));
                continue;
            }

            let mut flags = op_flags(change.op);
            rows.clear();
            // A later change of a key that has a placeholder has the whole row.
            let is_whole = change.unknown_columns == 0 || !spec.is_keyed();
            let old = change.old.filter(|_| spec.retracts && (change.new.is_none() || !spec.is_keyed()));
            // An old row that fails did so when it was new, and was never counted.
            if let Some(row) = old
                && self.write_row(&change, row as usize, time.old_time, RowVersion::Old, &mut rows).is_ok()
            {
                if change.new.is_some() && !matches!(spec.payload, Payload::Arguments(_)) {
                    // The operator may leave a row unfinished and take it up again, so each row is an item.
                    queue.push(flags | flag::HAS_OLD, change.sequence, watermark_before, &rows);
                    rows.clear();
                } else {
                    flags |= flag::HAS_OLD;
                }
            }
            if let Some(row) = change.new.filter(|_| is_whole) {
                match self.write_row(&change, row as usize, time.time, RowVersion::New { watermark_before }, &mut rows)
                {
                    Ok(()) => flags |= flag::HAS_NEW,
                    Err(error) => failures.push(Failure::new(self.batch, change, error)),
                }
            }
            queue.push(flags, change.sequence, *watermark, &rows);
        }
        failures
    }

    /// Why the change's old row cannot be taken out, if it must be.
    #[inline]
    fn old_row_error(&self, change: &Change) -> Option<RowError> {
        if self.plan.spec.needs_old_rows() && change.lacks_old_row() {
            Some(missing_old_row(change.key_row()))
        } else if self.plan.is_unstable && change.old.is_some() {
            Some(unstable_old_row(change.key_row()))
        } else {
            None
        }
    }

    /// Adds a row of a queue item. `change_time` counts if no column has the time. After an error, `out` is as it was.
    #[inline]
    fn write_row(
        &self,
        change: &Change,
        row: usize,
        change_time: i64,
        version: RowVersion,
        out: &mut Vec<u8>,
    ) -> Result<(), RowError> {
        // Such a row may lack all other values.
        let needs_only_key = matches!(version, RowVersion::Old) && self.plan.spec.is_keyed();
        if let Some(error) = self.errors.get(&row).filter(|_| !needs_only_key) {
            return Err(error.clone());
        }
        let time = match &self.time_column {
            Some(column) if needs_only_key => self.event_time(column, row).unwrap_or(BEGINNING),
            Some(column) => self.event_time(column, row)?,
            None => change_time,
        };
        let is_ahead = matches!(version, RowVersion::New { .. }) && time > self.time.horizon;
        let may_be_late = match version {
            RowVersion::Old => true,
            RowVersion::New { watermark_before } => is_ahead || time < watermark_before,
        };

        let spec = &self.plan.spec;
        let start = out.len();
        out.extend_from_slice(&ordered(time));
        out.push(is_ahead.into());
        let key_length = write_sized(out, |out| {
            for writer in &self.key {
                writer.write(row, out);
            }
        });
        let mut too_long = None;
        write_sized(out, |out| too_long = self.payload.write(spec, change, row, out));
        write_sized(out, |out| {
            if may_be_late && let Some(whole) = &self.whole {
                whole.write(row, out);
            }
        });

        if key_length > MAX_KEY_BYTES {
            too_long = spec.key.first().map(|part| part.name.as_str());
        }
        let Some(name) = too_long.filter(|_| !needs_only_key) else { return Ok(()) };
        out.truncate(start);
        Err(RowError::new(row, name, "the value is over 16 KiB, too long to group or rank rows by").fix("use its MD5"))
    }

    #[inline]
    fn event_time(&self, column: &TimeColumn, row: usize) -> Result<i64, RowError> {
        if column.times.is_null(row) {
            let fix = "give it a value with COALESCE, or filter such rows out, in a transform";
            return Err(RowError::new(row, column.name, "the event time is NULL").fix(fix));
        }
        let time = column.times.value(row);
        // A time past the horizon is no error, since `max-ahead` sets its row aside.
        if !EVENT_TIMES.contains(&time) && time <= self.time.horizon {
            return Err(RowError::new(row, column.name, "the event time is outside the years 1 to 9999"));
        }
        Ok(time)
    }
}

fn op_flags(op: Op) -> u8 {
    match op {
        Op::Read => flag::IS_READ,
        Op::Update => flag::IS_UPDATE,
        Op::Insert | Op::Delete => 0,
    }
}
