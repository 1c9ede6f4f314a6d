//! What the sink does for each event that is not a batch of changes.

use pipeline_api::{Event, RecopyCause, Result, RowSet, SinkTable, TableId, now_micros};

use super::KafkaSink;
use crate::sink::encoder::Encoder;
use crate::sink::producer::Record;
use crate::sink::repair::{Goal, Item, Job, Kind, Stream, no_rows};

impl KafkaSink {
    pub(super) async fn write_notice(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let Some(table) = self.tables.get(&event.schema().id).cloned() else { return Ok(()) };
        let stream = Stream { table: table.schema.id.clone(), origin: origin.clone() };
        self.repairs.note(&stream, event);

        let is_queued = self.repairs.queue(&stream.table, origin).is_some();
        let kind = match event {
            Event::Truncate { time, .. } => self.truncation(&table, origin, *time).await?,
            Event::Reset(recopy) if recopy.rows.is_all() && self.can_send_truncate(&table) => {
                Some(Kind::TruncateRecord { time: now_micros() })
            }
            Event::RecopyStarted(recopy) | Event::Reset(recopy) => {
                let goal = match recopy.cause {
                    RecopyCause::Request | RecopyCause::Restart => Goal::EveryRow,
                    RecopyCause::Backfill | RecopyCause::Repair => Goal::Differences,
                };
                self.repair(&table, origin, goal, &recopy.rows, now_micros()).await?
            }
            Event::RecopyEnded(_) if is_queued => Some(Kind::End),
            Event::TruncateSkipped(_) if is_queued => Some(Kind::Cancel),
            _ => None,
        };
        let Some(kind) = kind else { return Ok(()) };

        self.send_reordered().await?;
        self.enqueue(&stream, Item::notice(kind)).await
    }

    async fn truncation(&mut self, table: &SinkTable, origin: &TableId, time: i64) -> Result<Option<Kind>> {
        if self.can_send_truncate(table) {
            return Ok(Some(Kind::TruncateRecord { time }));
        }
        if table.keeps_deleted_rows {
            return Ok(Some(Kind::Cancel));
        }
        self.repair(table, origin, Goal::Truncation, &RowSet::all(), time).await
    }

    /// In a topic with other rows, such a record would stand for those too.
    fn can_send_truncate(&self, table: &SinkTable) -> bool {
        let id = &table.schema.id;
        self.config.sends_truncates && !self.merged_tables.contains(id) && !self.config.records.shares_topic(id)
    }

    /// The start of a repair, unless the topic cannot be compared with the origin.
    async fn repair(
        &mut self,
        table: &SinkTable,
        origin: &TableId,
        goal: Goal,
        rows: &RowSet,
        time: i64,
    ) -> Result<Option<Kind>> {
        let config = self.config.clone();
        // An outbox's records are messages, which no later change takes back.
        if config.records.is_outbox() || !config.repairs_topics {
            return Ok(None);
        }
        let Some(own_rows) = table.origin_rows.get(origin) else {
            let id = &table.schema.id;
            tracing::warn!(
                "the rows that {origin} has lost get no delete in Kafka, since nothing tells them from the other rows \
                 of {id}. Add `__table_name__` or `__schema_name__` to the projection and to `primary-keys`"
            );
            return Ok(None);
        };

        let batch = no_rows(&table.schema);
        let mut encoder = Encoder::new(&config.records, &batch, &table.source, origin);
        self.register_schemas(&mut encoder).await?;
        let job = Job::new(&config.records, table, &encoder, goal, rows.and(own_rows), time);
        Ok(Some(Kind::Start(Box::new(job))))
    }

    pub(super) async fn send_truncate(&mut self, table: &TableId, time: i64) -> Result<()> {
        let Some(value) = self.config.records.format.truncate(table, time) else { return Ok(()) };
        self.open_transaction().await?;
        let topic = self.config.records.topic(table);
        tracing::debug!("sending a TRUNCATE record to topic {topic}");
        // Each partition gets one, so that it is in order with every key.
        for partition in 0..self.producer.partition_count(&topic).await? {
            self.sender.send(Record::to(&topic).partition(partition).payload(&value)).await?;
        }
        Ok(())
    }
}
