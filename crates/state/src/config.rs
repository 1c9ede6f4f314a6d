//! Where state is kept, and how much of it stays in memory.

use std::path::{Path, PathBuf};

use pipeline_api::MemoryBudget;

#[derive(Debug, Clone)]
pub struct StateConfig {
    /// The folder of the logs that checkpoints name.
    pub logs: PathBuf,
    /// The folder for entries that do not fit in memory. Nothing in it outlasts the process.
    pub cache: PathBuf,
    /// How many bytes of entries stay in memory.
    pub memory: usize,
}

impl StateConfig {
    /// The configuration for all operators of a pipeline together.
    pub fn within(state_dir: &Path, budget: MemoryBudget) -> Self {
        Self {
            logs: state_dir.join("windows"),
            cache: state_dir.join("cache"),
            memory: budget.part(160 << 20) + budget.surplus() / 2,
        }
    }

    /// The configuration for a store that no checkpoint names.
    pub fn scratch(folder: &Path, memory: usize) -> Self {
        Self { logs: folder.to_owned(), cache: folder.to_owned(), memory }
    }

    /// The configuration for one of `count` users that share the memory equally.
    pub fn divided_by(&self, count: usize) -> Self {
        Self { memory: self.memory / count.max(1), ..self.clone() }
    }
}
