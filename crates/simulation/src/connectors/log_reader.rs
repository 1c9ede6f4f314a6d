//! Reads the database's log, which arrives in pieces that may end inside a transaction.

use std::collections::VecDeque;
use std::time::Duration;

use pipeline_api::{Event, HeldBack, Output, Result};
use pipeline_cdc::{Applied, ExistingRows, KeyOrder, LogReader, Purpose, RunEnd, StoredProgress};
use tokio::time::{Instant, sleep, sleep_until};

use super::capture::{Capture, ChangeBuffer, Details, Position, SourceTable};
use crate::link::Link;
use crate::servers::{Definition, Operation, Record};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

enum LogMessage {
    Begin { transaction: u64 },
    Record(Record),
    Commit,
}

pub struct FakeLogReader {
    link: Link,
    /// The messages that the server has sent, of which the first `arrived` can be applied.
    messages: VecDeque<LogMessage>,
    arrived: usize,
    next_arrival: Instant,
    /// The offset up to which the server has sent its log.
    sent: u64,
    applied: u64,
    head_at_start: u64,
}

impl FakeLogReader {
    pub fn new(link: Link, from: u64, head_at_start: u64) -> Self {
        let messages = VecDeque::new();
        Self { link, messages, arrived: 0, next_arrival: Instant::now(), sent: from, applied: from, head_at_start }
    }

    fn send_new_transactions(&mut self) {
        let database = &self.link.world().database;
        for transaction in self.sent + 1..=database.head() {
            self.messages.push_back(LogMessage::Begin { transaction });
            self.messages.extend(database.records(transaction).iter().cloned().map(LogMessage::Record));
            self.messages.push_back(LogMessage::Commit);
        }
        self.sent = database.head();
    }
}

/// Every record counts as a row of its table, so that a run which resumes inside a transaction repeats no migration.
async fn apply_record(record: Record, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
    let Record { serial, table: name, operation } = record;
    let is_repeat = capture.rows_to_skip(&name) > 0;
    capture.count_rows(&name, 1);
    if is_repeat {
        return Ok(());
    }
    if let Operation::Create(definition) = operation {
        return capture.add_table(definition.into(), ExistingRows::Snapshot);
    }

    let transaction = *capture.transaction().expect("a record is inside a transaction");
    if let Operation::Change { old, new } = operation {
        capture.buffer_mut(&name).expect("every table is captured").push(transaction, serial, old, new);
        return Ok(());
    }

    capture.flush_table(&name, output).await?;
    let table = capture.table(&name).expect("every table is captured").clone();
    let schema = table.schema.clone();
    match operation {
        Operation::Alter(definition) => alter(&table, definition, capture),
        Operation::Truncate => {
            let position = transaction - 1;
            capture.snapshot.absorb(Event::Truncate { schema, time: serial, position }, output).await
        }
        _ => capture.snapshot.recopy(schema, Purpose::Repair, "it was rewritten"),
    }
}

fn alter(old: &SourceTable, definition: Definition, capture: &mut Capture) -> Result<()> {
    let key_order = if definition.key_type == old.definition.key_type { KeyOrder::Same } else { KeyOrder::Changed };
    let is_new = |id: u32| old.definition.extra_columns.iter().all(|known| known.id != id);
    let gains_default = definition.extra_columns.iter().any(|column| column.default.is_some() && is_new(column.id));

    let table = SourceTable::from(definition);
    let schema = table.schema.clone();
    capture.replace_table(old, table);
    capture.snapshot.change_schema(schema.clone(), key_order)?;
    if gains_default {
        capture.snapshot.recopy(schema, Purpose::Backfill, "it has a new column with a default")?;
    }
    Ok(())
}

impl LogReader for FakeLogReader {
    type Position = Position;
    type Buffer = ChangeBuffer;
    type Details = Details;

    /// Each message counts as one byte, so a large transaction takes several steps.
    const STEP_BYTES: usize = 4;
    const CURRENT_LAG: Duration = Duration::from_millis(500);

    fn has_record(&self) -> bool {
        self.arrived > 0
    }

    fn is_drained(&self) -> bool {
        self.arrived == 0
    }

    async fn receive(&mut self) -> Result<()> {
        sleep_until(self.next_arrival).await;
        self.send_new_transactions();
        while self.messages.is_empty() {
            sleep(POLL_INTERVAL).await;
            self.send_new_transactions();
        }

        self.link.call("receive log", |world| {
            self.arrived = world.random.usize(1..16).min(self.messages.len());
            let longest = if world.one_in(12) { 1500 } else { 10 };
            self.next_arrival = Instant::now() + world.random_delay(..longest);
            Ok(())
        })
    }

    async fn apply_next(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        self.arrived -= 1;
        match self.messages.pop_front().expect("a message has arrived") {
            LogMessage::Begin { transaction } => {
                let lag = self.link.world().database.visible_at(transaction).elapsed();
                capture.begin_transaction(transaction, lag);
            }
            LogMessage::Record(record) => apply_record(record, capture, output).await?,
            LogMessage::Commit => {
                self.applied = capture.end_transaction().expect("a commit ends a transaction");
                capture.position.offset = self.applied;
            }
        }
        Ok(Applied::Done { bytes: 1 })
    }

    async fn between_transactions(&mut self, capture: &mut Capture, _: &mut dyn Output) -> Result<()> {
        if self.messages.is_empty() {
            capture.note_idle();
        }
        Ok(())
    }

    fn server_lag(&self, _: &Position) -> Result<Duration> {
        Ok(Duration::ZERO)
    }

    fn has_caught_up(&self) -> bool {
        self.applied >= self.head_at_start
    }

    fn may_finish(&self, _: &Position) -> bool {
        false
    }

    fn details(&self, progress: StoredProgress) -> Details {
        Details { tables: Vec::new(), copies: progress.copies }
    }

    fn release(&mut self, position: &Position) {
        // A confirmation that is lost only makes the server keep more log.
        let _ = self.link.call("confirm the log", |world| {
            world.database.confirmed = world.database.confirmed.max(position.offset);
            Ok(())
        });
    }

    fn held_back(&self, _: &Capture) -> Vec<HeldBack> {
        Vec::new()
    }

    async fn close(self, _: RunEnd) -> Result<()> {
        Ok(())
    }
}
