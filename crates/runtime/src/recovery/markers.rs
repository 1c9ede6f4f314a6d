//! Reads where the sinks stand, for a run that has only a savepoint.

use std::collections::BTreeMap;

use pipeline_api::{Claims, Code, Error, Marker, Result};
use pipeline_plan::config::{Pipeline, SchemaChangeAction, SchemaChangeKind};

use crate::checkpoint::{Checkpoint, Decider, Store};
use crate::follower::Connection;

/// How the sinks that mark each table stand.
pub struct MarkedTables {
    /// The markers by their sink's key.
    pub markers: BTreeMap<String, Vec<Marker>>,
    /// The savepoint's checkpoint, with those sinks taken as they are.
    pub adopted: Checkpoint,
}

impl MarkedTables {
    pub fn all(&self) -> impl Iterator<Item = &Marker> {
        self.markers.values().flatten()
    }
}

/// Fences every earlier run at each deciding sink, so that the markers which are returned are their last.
pub async fn fence<'a>(pipeline: &'a Pipeline, store: &Store) -> Result<Vec<Decider<'a>>> {
    let mut deciders = Vec::new();
    for block in pipeline.sinks.iter().filter(|sink| sink.config.properties().decides()) {
        let marker = Connection::open(pipeline, block, store, &Claims::default()).await?.marker;
        deciders.push(Decider { key: &block.key, marker });
    }
    Ok(deciders)
}

pub fn decided<'a>(deciders: &'a [Decider]) -> impl Iterator<Item = &'a Marker> {
    deciders.iter().flat_map(|decider| &decider.marker)
}

/// Reads the markers of the tables that `base` knows. It changes nothing.
pub async fn marked_tables(pipeline: &Pipeline, base: &Checkpoint) -> Result<MarkedTables> {
    let mut marked = MarkedTables { markers: BTreeMap::new(), adopted: base.clone() };
    for sink in pipeline.sinks.iter().filter(|sink| sink.config.properties().marks_tables()) {
        let Some(saved) = marked.adopted.sinks.get_mut(&sink.key) else { continue };
        let Some(tables) = sink.config.as_table_markers() else {
            let message = format!("the {} sink cannot tell whether its tables are ahead of a savepoint", sink.key);
            return Err(Error::new(Code::Unsupported, message).with_fix("run from the pipeline's own state"));
        };
        let may_keep_rows = matches!(sink.policy.action(SchemaChangeKind::TruncateTable), SchemaChangeAction::Skip);
        let (markers, state) = tables.adopt(saved, may_keep_rows).await?;
        marked.markers.insert(sink.key.clone(), markers);
        *saved = state;
    }
    Ok(marked)
}
