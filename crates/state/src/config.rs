//! Where state is kept, and how much of it stays in memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use pipeline_api::MemoryBudget;

#[derive(Debug, Clone)]
pub struct StateConfig {
    pub folder: PathBuf,
    /// Checkpoints name the store's files, so its owner removes them. Otherwise the store does, and it keeps no log.
    pub is_checkpointed: bool,
    /// How many bytes the store may take in memory.
    pub memory: usize,
    pub pool: MemoryPool,
}

/// The stores that a budget has been [divided](StateConfig::divided_by) among. One may use what the others leave.
#[derive(Debug, Clone)]
pub struct MemoryPool {
    /// How many times one store's memory the whole budget is.
    pub(crate) stores: usize,
    pub(crate) used: Arc<AtomicUsize>,
}

impl Default for MemoryPool {
    fn default() -> Self {
        Self { stores: 1, used: Arc::default() }
    }
}

impl StateConfig {
    /// The configuration for all operators of a pipeline together.
    pub fn within(state_dir: &Path, budget: MemoryBudget) -> Self {
        let memory = budget.part(160 << 20) + budget.surplus() / 2;
        Self { folder: state_dir.join("windows"), is_checkpointed: true, memory, pool: MemoryPool::default() }
    }

    /// The configuration for a store that no checkpoint names.
    pub fn scratch(folder: &Path, memory: usize) -> Self {
        Self { folder: folder.to_owned(), is_checkpointed: false, memory, pool: MemoryPool::default() }
    }

    pub fn without_checkpoints(self) -> Self {
        Self { is_checkpointed: false, ..self }
    }

    /// The configuration for one of `count` users that share the memory equally.
    pub fn divided_by(&self, count: usize) -> Self {
        let count = count.max(1);
        let pool = MemoryPool { stores: self.pool.stores * count, used: self.pool.used.clone() };
        Self { memory: self.memory / count, pool, ..self.clone() }
    }
}
