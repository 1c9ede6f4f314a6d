//! The last stretch of a table's events: through its routes, and into the schema that each sink has for it.

use std::sync::Arc;

use pipeline_api::{
    ChangeBatch, Changes, Code, Error, Event, Recopy, RecopyCause, Result, RowSet, TableId, TableSchema,
};
use pipeline_operators::failure::{Failure, remove_failed_rows};
use pipeline_plan::config::{Pipeline, SchemaChangeAction, SchemaChangeKind, SinkBlock};
use pipeline_plan::plan::{Converted, Plan, TablePlan};

/// What one event has become.
pub struct Delivery {
    /// The table before its routes.
    pub origin: TableId,
    pub events: Vec<SinkEvent>,
    /// The memory that the events hold, most of which they share.
    pub bytes: usize,
}

pub struct SinkEvent {
    /// The index of the sink.
    pub sink: usize,
    pub event: Event,
}

/// The sinks that a batch is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    All,
    NeedsEveryChange,
}

impl Audience {
    /// A table with no key is reset before it is read again, so most sinks have no use for the changes before that.
    pub fn of(table: &TablePlan, batch: &ChangeBatch) -> Self {
        let precedes_reset = batch.schema.key.is_empty() && batch.iter().take(1).any(|change| change.precedes_read);
        if precedes_reset && !table.keeps_deleted_rows_by_key() { Self::NeedsEveryChange } else { Self::All }
    }

    pub fn has(self, sink: &SinkBlock) -> bool {
        self == Self::All || sink.config.properties().needs_every_change
    }
}

/// No sink is given an empty batch. The rows that a route or a sink cannot take are added to `failures`.
pub fn deliver_changes(
    pipeline: &Pipeline,
    plan: &Plan,
    batch: &ChangeBatch,
    audience: Audience,
    failures: &mut Vec<Failure>,
) -> Result<Delivery> {
    let origin = batch.schema.id.clone();
    let mut events = Vec::new();
    for target in &plan.topology.streams[&origin].targets {
        let sinks = &plan.topology.targets[target].sinks;
        if sinks.is_empty() || batch.is_empty() {
            continue;
        }
        let Converted { batch: routed, errors } = plan.route(batch, target)?;
        let routed = remove_failed_rows(routed, errors, failures)?;

        for &index in sinks.iter().filter(|&&index| audience.has(&pipeline.sinks[index])) {
            let fitted = fit_to_sink(&pipeline.sinks[index], plan, target, &routed, failures)?;
            if let Some(batch) = fitted.filter(|batch| !batch.is_empty()) {
                events.push(SinkEvent { sink: index, event: Event::Changes(batch) });
            }
        }
    }
    Ok(Delivery { origin, bytes: if events.is_empty() { 0 } else { batch.size() }, events })
}

/// Returns `None` if the sink takes nothing of this batch.
fn fit_to_sink(
    sink: &SinkBlock,
    plan: &Plan,
    target: &TableId,
    batch: &ChangeBatch,
    failures: &mut Vec<Failure>,
) -> Result<Option<ChangeBatch>> {
    let keeps_rows = sink.config.properties().keeps_rows();
    let Some(schema) = plan.sink_schema(sink, target) else { return Ok(None) };
    // A backfill's rows are no changes. They only give stored rows the value of a new column.
    if batch.is_backfill() && !keeps_rows {
        return Ok(None);
    }

    let Converted { batch: converted, errors } = match &batch.changes {
        // A stored row stays as it is until a change brings all of its values.
        Changes::Logged(changes) if keeps_rows && changes.iter().any(|change| change.unknown_columns != 0) => {
            schema.convert(&batch.filter(|index| changes[index].unknown_columns == 0)?)?
        }
        _ => schema.convert(batch)?,
    };
    let converted = remove_failed_rows(converted, errors, failures)?;
    let refused = sink.config.screen(&converted);
    remove_failed_rows(converted, refused, failures).map(Some)
}

/// Delivers any event but changes.
pub fn deliver_notice(pipeline: &Pipeline, plan: &Plan, event: &Event) -> Result<Delivery> {
    let origin = event.schema().id.clone();
    let mut events = Vec::new();
    for target in &plan.topology.streams[&origin].targets {
        for &index in &plan.topology.targets[target].sinks {
            let sink = &pipeline.sinks[index];
            let Some(schema) = plan.sink_schema(sink, target) else { continue };
            let rows_in_sink = |rows: &RowSet| plan.rows_in_sink(&origin, rows, sink, target);
            let Some(event) = to_sink_table(event, schema.output.clone(), sink, rows_in_sink)? else { continue };
            if let Some(event) = apply_policy(sink, &origin, event)? {
                events.push(SinkEvent { sink: index, event });
            }
        }
    }
    Ok(Delivery { origin, events, bytes: 0 })
}

/// The event as it concerns the table that a route leads to, unless it is nothing to this sink.
fn to_sink_table(
    event: &Event,
    schema: Arc<TableSchema>,
    sink: &SinkBlock,
    rows_in_sink: impl Fn(&RowSet) -> Option<RowSet>,
) -> Result<Option<Event>> {
    let recopy_in_sink = |recopy: &Recopy| {
        let untold =
            || Error::new(Code::Internal, format!("a sink cannot tell which rows of {} are read", recopy.schema.id));
        Ok::<_, Error>(Recopy {
            schema: schema.clone(),
            cause: recopy.cause,
            rows: rows_in_sink(&recopy.rows).ok_or_else(untold)?,
        })
    };
    Ok(Some(match event {
        Event::Changes(_) => return Ok(None),
        Event::Truncate { time, position, .. } => Event::Truncate { schema, time: *time, position: *position },
        Event::TruncateSkipped(_) => Event::TruncateSkipped(schema),
        Event::PartitionsDropped { rows, .. } => {
            Event::PartitionsDropped { schema, rows: rows_in_sink(rows).unwrap_or_else(RowSet::all) }
        }
        Event::Dropped(_) => Event::Dropped(schema),
        Event::Renamed { to, .. } => Event::Renamed { schema, to: to.clone() },
        Event::RecopyStarted(Recopy { cause: RecopyCause::Backfill, .. }) if !sink.config.properties().keeps_rows() => {
            return Ok(None);
        }
        Event::RecopyStarted(recopy) => Event::RecopyStarted(recopy_in_sink(recopy)?),
        Event::Reset(recopy) => Event::Reset(recopy_in_sink(recopy)?),
        Event::RecopyEnded(_) => Event::RecopyEnded(schema),
    }))
}

/// Returns what the sink's `schema.change.behavior` leaves of a truncate or a drop.
fn apply_policy(sink: &SinkBlock, id: &TableId, event: Event) -> Result<Option<Event>> {
    let kind = match event {
        Event::Truncate { .. } => SchemaChangeKind::TruncateTable,
        Event::Dropped(_) => SchemaChangeKind::DropTable,
        // The re-snapshot that follows removes the rows of a sink that has not heard of this.
        Event::PartitionsDropped { .. } => {
            let is_kept = sink.policy.action(SchemaChangeKind::DropPartition) == SchemaChangeAction::Skip;
            return Ok(is_kept.then_some(event));
        }
        _ => return Ok(Some(event)),
    };
    let is_truncate = kind == SchemaChangeKind::TruncateTable;
    let verb = if is_truncate { "truncated" } else { "dropped" };
    match sink.policy.action(kind) {
        SchemaChangeAction::Apply => Ok(Some(event)),
        SchemaChangeAction::Skip => {
            tracing::warn!("{id} has been {verb}, and the {} sink is set to keep its rows", sink.key);
            Ok(is_truncate.then(|| Event::TruncateSkipped(event.schema().clone())))
        }
        SchemaChangeAction::Stop => {
            let message = format!(
                "{id} has been {verb}, and `schema.change.behavior` is exception. Choose another behavior to go on"
            );
            Err(Error::new(Code::SchemaChange, message).of_table(id))
        }
    }
}
