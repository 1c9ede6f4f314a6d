//! Reads where the sinks stand, for a run that has only a savepoint.

use pipeline_api::{Claims, Code, Error, Marker, Result, SinkContext};
use pipeline_plan::config::{Pipeline, SchemaChangeAction, SchemaChangeKind};

use crate::checkpoint::{Checkpoint, Decider, Store};

/// How the sinks that mark each table stand.
pub struct MarkedTables {
    pub markers: Vec<Marker>,
    /// The savepoint's checkpoint, with those sinks taken as they are.
    pub adopted: Checkpoint,
}

/// Fences every earlier run at the deciding sink, so that the marker which is returned is its last.
pub async fn fence<'a>(pipeline: &'a Pipeline, store: &Store) -> Result<Option<Decider<'a>>> {
    let Some(block) = pipeline.sinks.iter().find(|sink| sink.config.properties().decides()) else { return Ok(None) };
    let context = SinkContext {
        cache: &store.empty_cache()?,
        folder: &store.sink_folder()?,
        budget: pipeline.budget,
        claims: Claims::default(),
    };
    let mut sink = block.config.connect(context).await?;
    Ok(Some(Decider { key: &block.key, marker: sink.committed_marker().await? }))
}

/// Reads the markers of the tables that `base` knows. It changes nothing.
pub async fn marked_tables(pipeline: &Pipeline, base: &Checkpoint) -> Result<MarkedTables> {
    let mut marked = MarkedTables { markers: Vec::new(), adopted: base.clone() };
    for sink in pipeline.sinks.iter().filter(|sink| sink.config.properties().marks_tables()) {
        let Some(saved) = marked.adopted.sinks.get_mut(&sink.key) else { continue };
        let Some(tables) = sink.config.as_table_markers() else {
            let message = format!("the {} sink cannot tell whether its tables are ahead of a savepoint", sink.key);
            return Err(Error::new(Code::Unsupported, message).with_fix("run from the pipeline's own state"));
        };
        let may_keep_rows = matches!(sink.policy.action(SchemaChangeKind::TruncateTable), SchemaChangeAction::Skip);
        let (markers, state) = tables.adopt(saved, may_keep_rows).await?;
        marked.markers.extend(markers);
        *saved = state;
    }
    Ok(marked)
}
