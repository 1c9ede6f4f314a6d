//! Which of a pipeline's tables writes to which destination. Two names may lead to one, as in a catalog that ignores case.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use uuid::Uuid;

use crate::{Code, Error, Result, TableId, lock};

/// One sink's handle on what all sinks of a session have claimed.
#[derive(Debug, Clone, Default)]
pub struct Claims {
    sink: String,
    /// By the destination's own id, the sink and its table.
    all: Arc<Mutex<HashMap<Uuid, (String, TableId)>>>,
}

impl Claims {
    pub fn for_sink(&self, key: &str) -> Self {
        Self { sink: key.to_owned(), all: self.all.clone() }
    }

    pub fn claim(&self, destination: Uuid, table: &TableId) -> Result<()> {
        let mut all = lock(&self.all);
        let (sink, other) = all.entry(destination).or_insert_with(|| (self.sink.clone(), table.clone()));
        if *sink == self.sink && other == table {
            return Ok(());
        }
        let message =
            format!("it is the very table that the {sink} sink writes as {other}, so each would undo the other's rows");
        let fix = "give one of them another name with a `route`, and run with `--on-edit copy`";
        Err(Error::new(Code::DestinationTaken, message).with_fix(fix).of_table(table))
    }

    pub fn release_all(&self) {
        lock(&self.all).retain(|_, (sink, _)| *sink != self.sink);
    }
}
