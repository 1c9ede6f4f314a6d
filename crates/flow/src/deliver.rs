//! The last stretch of a table's events: through its routes, and into the shape that each sink has for it.

use pipeline_api::{ChangeBatch, Changes, Error, Event, Result, TableId};

use pipeline_operators::failure::{Failure, sift};
use pipeline_plan::config::{Pipeline, SchemaChangeAction, SchemaChangeKind, SinkBlock};
use pipeline_plan::plan::{Converted, Plan};

/// What one event has become.
pub struct Delivery {
    pub origin: TableId,
    /// Each for the sink with that index.
    pub events: Vec<SinkEvent>,
    /// The memory that they hold, most of which they share.
    pub bytes: usize,
}

pub struct SinkEvent {
    pub sink: usize,
    pub event: Event,
}

/// No sink is given an empty batch.
pub fn deliver_changes(
    pipeline: &Pipeline,
    plan: &Plan,
    batch: &ChangeBatch,
    failures: &mut Vec<Failure>,
) -> Result<Delivery> {
    let origin = batch.schema.id.clone();
    let mut events = Vec::new();
    for target in plan.topology.streams[&origin]
        .targets
        .iter()
        .filter(|target| !plan.topology.targets[target].sinks.is_empty() && !batch.is_empty())
    {
        let Converted { batch: routed, errors: unfit } = plan.route(batch, target)?;
        let routed = sift(routed, unfit, failures)?;
        for &index in &plan.topology.targets[target].sinks {
            let sink = &pipeline.sinks[index];
            let Some(shape) = plan.sink_schema(sink, target).filter(|_| sink.config.properties().keeps_rows() || !batch.is_backfill())
            else {
                continue;
            };
            let Converted { batch: fitted, errors: unfit } = match &routed.changes {
                // A row stays as it is until a change brings all of its values.
                Changes::Logged(changes)
                    if sink.config.properties().keeps_rows() && changes.iter().any(|change| change.unknown_columns != 0) =>
                {
                    shape.convert(&routed.filter(|index| changes[index].unknown_columns == 0)?)?
                }
                _ => shape.convert(&routed)?,
            };
            let fitted = sift(fitted, unfit, failures)?;
            let unfit = sink.config.screen(&fitted);
            events.extend(
                Some(sift(fitted, unfit, failures)?)
                    .filter(|batch| !batch.is_empty())
                    .map(|batch| SinkEvent { sink: index, event: Event::Changes(batch) }),
            );
        }
    }
    Ok(Delivery { origin, bytes: if events.is_empty() { 0 } else { batch.size() }, events })
}

/// For any other event, of a table before its routes.
pub fn deliver_notice(pipeline: &Pipeline, plan: &Plan, event: &Event) -> Result<Delivery> {
    let origin = event.schema().id.clone();
    let mut events = Vec::new();
    for target in &plan.topology.streams[&origin].targets {
        for &index in &plan.topology.targets[target].sinks {
            let sink = &pipeline.sinks[index];
            let Some(shape) = plan.sink_schema(sink, target) else { continue };
            events.extend(permitted(sink, &origin, event.of(shape.output.clone()))?.map(|event| SinkEvent { sink: index, event }));
        }
    }
    Ok(Delivery { origin, events, bytes: 0 })
}

fn permitted(sink: &SinkBlock, id: &TableId, event: Event) -> Result<Option<Event>> {
    let (kind, done) = match event {
        Event::Truncate { .. } => (SchemaChangeKind::TruncateTable, "truncated"),
        Event::Dropped(_) => (SchemaChangeKind::DropTable, "dropped"),
        _ => return Ok(Some(event)),
    };
    match sink.policy.action(kind) {
        SchemaChangeAction::Apply => Ok(Some(event)),
        SchemaChangeAction::Skip => {
            tracing::warn!("{id} has been {done}, and the {} sink is set to keep its rows", sink.key);
            Ok((kind == SchemaChangeKind::TruncateTable).then(|| Event::TruncateSkipped(event.schema().clone())))
        }
        SchemaChangeAction::Stop => Err(Error::fatal(format!(
            "{id} has been {done}, and `schema.change.behavior` is exception. Choose another behavior to go on"
        ))),
    }
}
