//! Evaluates an operator's expressions on a batch, and queues each change as an item.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{Array, ArrayRef, TimestampMicrosecondArray};
use pipeline_api::{Change, ChangeBatch, Op, Result, RowError, TableSchema, now_micros};
use pipeline_expressions::{Clock, Compiled};

use super::aggregate::Function;
use pipeline_state::bytes::{digest, ordered, write_sized};
use super::cell::{self, RowWriter, Writer};
use super::queue::{Queue, flag};
use super::rule::Time;
use super::{BEGINNING, EVENT_TIMES, Stamp};
use crate::failure::Failure;

/// Of a key, and of a value that is part of one. The store's keys are limited.
const LONGEST_CELLS: usize = 16 << 10;
/// A longer distinct value is counted by its digest.
const LONGEST_DISTINCT: usize = 64;

#[derive(Debug)]
pub(super) struct Argument {
    pub name: String,
    pub compiled: Compiled,
    pub function: Function,
}

/// How an operator reads one table.
#[derive(Debug)]
pub struct Intake {
    pub schema: Arc<TableSchema>,
    pub late: Option<Arc<TableSchema>>,
    /// It takes old rows out, and so needs them whole.
    pub retracts: bool,
    pub(super) time: Option<Time>,
    pub(super) clock: Clock,
    pub(super) keys: Vec<(String, Compiled)>,
    pub(super) arguments: Vec<Argument>,
    /// The columns that a join keeps.
    pub(super) held: Option<Vec<usize>>,
    pub(super) has_unique_key: bool,
    /// It reads a value that differs in each change, and so cannot take a row out.
    pub(super) is_unstable: bool,
}

/// Where a batch stands in event time.
pub struct Timing<'a> {
    /// The column that has the event time, unless the stamps have it.
    pub column: Option<usize>,
    /// One for each change, if the table has an event time.
    pub stamps: &'a [Stamp],
    /// The watermark after the batch.
    pub after: i64,
    /// A later row is too far ahead of the clock.
    pub horizon: i64,
}

impl Timing<'_> {
    pub const NONE: Self = Self { column: None, stamps: &[], after: BEGINNING, horizon: i64::MAX };
}

struct Encoder<'a> {
    intake: &'a Intake,
    timing: &'a Timing<'a>,
    times: Option<(&'a str, &'a TimestampMicrosecondArray)>,
    keys: Vec<Writer<'a>>,
    arguments: Vec<Writer<'a>>,
    /// A joined row's identity, and its columns.
    held: Option<[RowWriter<'a>; 2]>,
    /// Tells a window's rows apart.
    key: Option<RowWriter<'a>>,
    whole: Option<RowWriter<'a>>,
    faults: BTreeMap<usize, RowError>,
}

impl Intake {
    pub fn reads_event_time(&self) -> bool {
        self.time == Some(Time::Event)
    }

    pub(super) fn expressions(&self) -> impl Iterator<Item = &Compiled> {
        let keys = self.keys.iter().map(|(_, compiled)| compiled);
        keys.chain(self.arguments.iter().map(|argument| &argument.compiled))
    }

    /// The ids of the columns that a join keeps.
    pub(super) fn held_ids(&self) -> impl Iterator<Item = u32> {
        self.held.iter().flatten().map(|&index| self.schema.columns[index].id)
    }

    /// `reached` is the latest watermark that the queue has been given.
    pub(super) fn enqueue(
        &self,
        batch: &ChangeBatch,
        timing: &Timing,
        reached: &mut i64,
        queue: &mut Queue,
    ) -> Result<Vec<Failure>> {
        self.clock.tick();
        let timing = if self.reads_event_time() { timing } else { &Timing::NONE };
        let mut faults = BTreeMap::new();
        let mut evaluate = |name: &str, compiled: &Compiled| {
            let evaluated = compiled.evaluate(&batch.rows)?;
            faults.extend(evaluated.failures.into_iter().map(|(row, cause)| (row, RowError::new(row, name, cause))));
            Ok(evaluated.values)
        };
        let keys: Vec<ArrayRef> =
            self.keys.iter().map(|(name, compiled)| evaluate(name, compiled)).collect::<Result<_>>()?;
        let arguments: Vec<ArrayRef> = self
            .arguments
            .iter()
            .map(|argument| evaluate(&argument.name, &argument.compiled))
            .collect::<Result<_>>()?;
        let columns = &self.schema.columns;
        let arrays = batch.rows.columns();
        let rows = |chosen: &[usize]| RowWriter::new(columns, arrays, chosen.iter().copied());
        let encoder = Encoder {
            intake: self,
            timing,
            times: timing
                .column
                .map(|index| (columns[index].name.as_str(), arrays[index].as_primitive::<TimestampMicrosecondType>())),
            keys: self
                .keys
                .iter()
                .zip(&keys)
                .map(|((_, compiled), array)| Writer::new(&compiled.ty, array, true))
                .collect(),
            arguments: (self.arguments.iter().zip(&arguments))
                .map(|(argument, array)| {
                    Writer::new(&argument.compiled.ty, array, argument.function == Function::CountDistinct)
                })
                .collect(),
            held: self
                .held
                .as_ref()
                .map(|held| [rows(if self.has_unique_key { &self.schema.key } else { held }), rows(held)]),
            key: (self.retracts && self.held.is_none()).then(|| rows(&self.schema.key)),
            whole: self.late.as_ref().map(|_| RowWriter::new(columns, arrays, 0..columns.len())),
            faults,
        };
        Ok(encoder.enqueue(batch, reached, queue))
    }
}

impl Encoder<'_> {
    fn enqueue(&self, batch: &ChangeBatch, reached: &mut i64, queue: &mut Queue) -> Vec<Failure> {
        let mut failures = Vec::new();
        let mut images = Vec::new();
        let stamps = self.timing.stamps;
        let now = if self.intake.time == Some(Time::Processing) { now_micros().max(*reached) } else { BEGINNING };
        let first = stamps.first().map_or(now, |stamp| stamp.watermark);
        if let Some(change) = batch.iter().next().filter(|_| first > *reached) {
            *reached = first;
            queue.push(0, change.sequence, first, &[]);
        }
        for (index, change) in batch.iter().enumerate().filter(|(_, change)| !change.precedes_read) {
            let time = stamps.get(index).map_or(now, |stamp| stamp.time);
            let before = *reached;
            *reached = before.max(stamps.get(index + 1).map_or(self.timing.after, |next| next.watermark));
            if self.intake.retracts && change.lacks_old_row() {
                failures.push(Failure::new(batch, change, crate::transform::lacks_old_row(change.key_row())));
                continue;
            }
            if self.intake.is_unstable && change.old.is_some() {
                failures.push(Failure::new(batch, change, crate::transform::unstable_row(change.key_row())));
                continue;
            }
            let mut flags = kind_flags(&change);
            images.clear();
            // An old row that fails did so when it was new, and was never counted.
            if change
                .old
                .is_some_and(|row| self.intake.retracts && self.image(row as usize, time, None, &mut images).is_ok())
            {
                flags |= flag::HAS_OLD;
            }
            if self.held.is_some() && flags & flag::HAS_OLD != 0 && change.new.is_some() {
                // A join works on one row at a time, which it may leave and take up again.
                queue.push(flags, change.sequence, before, &images);
                flags &= !flag::HAS_OLD;
                images.clear();
            }
            match change.new.map(|row| self.image(row as usize, time, Some(before), &mut images)) {
                Some(Ok(())) => flags |= flag::HAS_NEW,
                Some(Err(unfit)) => failures.push(Failure::new(batch, change, unfit)),
                None => {}
            }
            queue.push(flags, change.sequence, *reached, &images);
        }
        failures
    }

    /// A new row comes with the watermark before it. After an error, `out` is as it was.
    #[inline]
    fn image(&self, row: usize, time: i64, watermark: Option<i64>, out: &mut Vec<u8>) -> Result<(), RowError> {
        if let Some(unfit) = self.faults.get(&row) {
            return Err(unfit.clone());
        }
        let time = match self.times {
            Some((name, times)) if times.is_null(row) => {
                return Err(RowError::new(row, name, "the event time is NULL")
                    .fix("give it a value with COALESCE, or filter such rows out, in a transform"));
            }
            Some((name, times))
                if !EVENT_TIMES.contains(&times.value(row)) && times.value(row) <= self.timing.horizon =>
            {
                return Err(RowError::new(row, name, "the event time is outside the years 1 to 9999"));
            }
            Some((_, times)) => times.value(row),
            None => time,
        };
        let start = out.len();
        let is_ahead = watermark.is_some() && time > self.timing.horizon;
        let mut too_long = None;
        out.extend_from_slice(&ordered(time));
        out.push(is_ahead.into());
        if write_sized(out, |out| self.keys.iter().for_each(|writer| writer.write(row, out))) > LONGEST_CELLS {
            too_long = self.intake.keys.first().map(|(name, _)| name);
        }
        write_sized(out, |out| too_long = too_long.or(self.payload(row, out)));
        let may_be_late = is_ahead || watermark.is_none_or(|watermark| time < watermark);
        write_sized(out, |out| self.whole.iter().filter(|_| may_be_late).for_each(|whole| whole.write(row, out)));
        too_long.map_or(Ok(()), |name| {
            out.truncate(start);
            Err(RowError::new(row, name, "the value is over 16 KiB, too long to group or rank rows by")
                .fix("use its MD5"))
        })
    }

    /// Returns the name of an argument that is too long.
    #[inline]
    fn payload(&self, row: usize, out: &mut Vec<u8>) -> Option<&String> {
        if let Some([identity, columns]) = &self.held {
            let start = out.len();
            identity.write(row, out);
            let identity = digest(&out[start..]);
            out.truncate(start);
            out.extend_from_slice(&identity);
            columns.write(row, out);
        }
        for (writer, argument) in self.arguments.iter().zip(&self.intake.arguments) {
            let start = out.len();
            writer.write(row, out);
            match argument.function {
                _ if out.len() - start <= LONGEST_DISTINCT => {}
                Function::Count | Function::CountDistinct => {
                    let digest = i128::from_be_bytes(digest(&out[start..]));
                    out.truncate(start);
                    cell::put_wide(digest, out);
                }
                _ if self.intake.retracts && out.len() - start > LONGEST_CELLS => return Some(&argument.name),
                _ => {}
            }
        }
        self.key.iter().for_each(|key| key.write(row, out));
        None
    }
}

fn kind_flags(change: &Change) -> u8 {
    match change.op {
        Op::Read => flag::IS_READ,
        Op::Update => flag::IS_UPDATE,
        Op::Insert | Op::Delete => 0,
    }
}
