//! Keeps the changes that a sink holds already from reaching it again.
//!
//! **Invariant.** A run from a savepoint reads the log from the slowest sink's marker on. Every other sink gets no logged
//! change from before its own marker.
//!
//! **Crashes.** Each checkpoint has those offsets until the source has passed them all. No marker of that time tells
//! what its sink holds, so none lets a run go on from it alone.

use pipeline_api::{Changes, Event, Result};

/// What a sink that holds the log up to the offset `until` still needs of an event.
pub fn unseen(event: Event, until: u64) -> Result<Option<Event>> {
    // A position of zero is that of an event which the pipeline has made itself.
    let is_seen = |position: u64| (1..until).contains(&position);
    Ok(match &event {
        Event::Truncate { position, .. } if is_seen(*position) => None,
        Event::Changes(batch) => match &batch.changes {
            Changes::Logged(changes) => {
                let unseen = batch.filter(|index| !is_seen(changes[index].position))?;
                (!unseen.is_empty()).then_some(Event::Changes(unseen))
            }
            Changes::Read { .. } => Some(event),
        },
        _ => Some(event),
    })
}
