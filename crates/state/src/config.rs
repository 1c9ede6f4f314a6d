//! Where state is kept, and how much of it stays in memory.

use std::path::{Path, PathBuf};

use pipeline_api::MemoryBudget;

#[derive(Debug, Clone)]
pub struct StateConfig {
    pub folder: PathBuf,
    /// Checkpoints name the store's files, so its owner removes them. Otherwise the store does, and it keeps no log.
    pub is_checkpointed: bool,
    /// How many bytes the store may take in memory.
    pub memory: usize,
}

impl StateConfig {
    /// The configuration for all operators of a pipeline together.
    pub fn within(state_dir: &Path, budget: MemoryBudget) -> Self {
        let memory = budget.part(160 << 20) + budget.surplus() / 2;
        Self { folder: state_dir.join("windows"), is_checkpointed: true, memory }
    }

    /// The configuration for a store that no checkpoint names.
    pub fn scratch(folder: &Path, memory: usize) -> Self {
        Self { folder: folder.to_owned(), is_checkpointed: false, memory }
    }

    pub fn without_checkpoints(self) -> Self {
        Self { is_checkpointed: false, ..self }
    }

    /// The configuration for one of `count` users that share the memory equally.
    pub fn divided_by(&self, count: usize) -> Self {
        Self { memory: self.memory / count.max(1), ..self.clone() }
    }
}
