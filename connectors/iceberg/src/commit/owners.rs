//! Tells which origin a file belongs to.

use std::collections::HashMap;

use super::state::TableState;
use crate::format::{is_own_file, origin_label};

pub struct Owners {
    /// The index of each origin but the first, by its label.
    by_label: HashMap<String, usize>,
}

impl Owners {
    pub fn new(state: &TableState) -> Self {
        let mut by_label = HashMap::new();
        for index in 0..state.origins().count() {
            if let Some(label) = state.label(index) {
                by_label.insert(label, index);
            }
        }
        Self { by_label }
    }

    /// The index of a file's origin. Returns `None` for a file that another engine wrote in a merged table, since that
    /// may hold rows of any origin.
    pub fn of(&self, path: &str) -> Option<usize> {
        if let Some(index) = origin_label(path).and_then(|label| self.by_label.get(label)) {
            return Some(*index);
        }
        if self.is_mixed(path) { None } else { Some(0) }
    }

    /// Whether another engine wrote the file in a merged table.
    pub fn is_mixed(&self, path: &str) -> bool {
        !self.by_label.is_empty() && !is_own_file(path)
    }
}
