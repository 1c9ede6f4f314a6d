//! Finds each sink's state in a checkpoint, wherever the sink now stands in the file.
//!
//! A checkpoint knows a sink by its key, which is its type and its place among the sinks of that type. So after an edit
//! the keys are matched by what each sink's destination holds, and the checkpoint is given today's keys before it is used.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Code, Error, Result};
use pipeline_plan::config::{Pipeline, SinkBlock};

use crate::checkpoint::{Checkpoint, Savepoint};

/// How well a sink fits a stored key. An earlier field outweighs all later ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    /// The sink's commit decides, as that of the stored key did, and no other sink's can.
    decides: bool,
    /// Its destination holds what the stored state names.
    is_recognized: bool,
    /// How many of the stored tables its `tables` selects.
    selected: usize,
    is_in_place: bool,
}

fn sink_type(key: &str) -> &str {
    key.split('-').next().unwrap_or(key)
}

async fn fit(
    pipeline: &Pipeline,
    sink: &SinkBlock,
    key: &str,
    checkpoint: &Checkpoint,
    absent: &BTreeSet<String>,
) -> Result<Fit> {
    let identity = sink.config.as_identifiable().filter(|_| !absent.contains(&sink.key));
    let is_recognized = match (checkpoint.sinks.get(key), identity) {
        (Some(saved), Some(identity)) => match identity.recognizes(saved).await {
            // A sink may have no right to look at another's tables.
            Err(error) if sink.key != key && !error.is_transient() => false,
            outcome => outcome?,
        },
        _ => false,
    };
    let tables = checkpoint.plan.tables_of_sink(key);
    let deciders = pipeline.sinks.iter().filter(|other| other.config.properties().decides());
    Ok(Fit {
        decides: deciders.map(|other| &other.key).eq([&sink.key]) && checkpoint.decided_by.as_deref() == Some(key),
        is_recognized,
        selected: tables.filter(|id| sink.tables.as_ref().is_none_or(|selector| selector.matches(id))).count(),
        is_in_place: sink.key == key,
    })
}

pub async fn rekey_savepoint(pipeline: &Pipeline, savepoint: &mut Savepoint) -> Result<()> {
    for checkpoint in &mut savepoint.checkpoints {
        rekey(pipeline, checkpoint).await?;
    }
    Ok(())
}

/// Gives a checkpoint today's keys. The state of a sink that the file no longer has is dropped.
pub async fn rekey(pipeline: &Pipeline, checkpoint: &mut Checkpoint) -> Result<()> {
    rekey_without(pipeline, checkpoint, &BTreeSet::new()).await
}

/// Does the same, and asks no sink whose key is `absent`.
pub async fn rekey_without(pipeline: &Pipeline, checkpoint: &mut Checkpoint, absent: &BTreeSet<String>) -> Result<()> {
    let stored: BTreeSet<String> = checkpoint.plan.sink_keys().chain(checkpoint.sinks.keys()).cloned().collect();
    let mut keys = stored.iter().chain(pipeline.sinks.iter().map(|sink| &sink.key));
    if keys.all(|key| sink_type(key) == key) {
        return Ok(());
    }
    let mut candidates = Vec::new();
    for sink in &pipeline.sinks {
        for key in stored.iter().filter(|key| sink_type(key) == sink_type(&sink.key)) {
            let fit = fit(pipeline, sink, key, checkpoint, absent).await?;
            // With no evidence a sink keeps its place, and then says itself what its destination lacks.
            if fit.decides || fit.is_recognized || fit.is_in_place {
                candidates.push((fit, key, &sink.key));
            }
        }
    }
    candidates.sort_by(|a, b| b.0.cmp(&a.0));
    let mut renamed: BTreeMap<String, String> = BTreeMap::new();
    for (_, old, new) in candidates {
        if !renamed.contains_key(old) && !renamed.values().any(|taken| taken == new) {
            renamed.insert(old.clone(), new.clone());
        }
    }
    if !absent.is_empty() && !stored.iter().all(|key| renamed.get(key) == Some(key)) {
        let message = "sinks have been moved or removed in the file, so each must be asked which state is its own";
        return Err(Error::new(Code::Conflict, message));
    }
    checkpoint.rename_sinks(&renamed);
    Ok(())
}
