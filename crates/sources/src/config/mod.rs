//! The file's sources before they are opened.

mod abilities;
mod contract;
mod edits;
mod retention;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use edits::Move;
use pipeline_api::{Code, Declared, FirstParts, Problem, Rereading, SourceConfig, TableId};

use crate::{Prefix, SourceBlock};

/// The `source` blocks, of which there is at least one.
#[derive(Clone)]
pub struct Sources {
    blocks: Arc<[SourceBlock]>,
}

impl Sources {
    /// Returns `None` if there is no block.
    pub fn new(mut blocks: Vec<SourceBlock>) -> Option<Self> {
        if !blocks.iter().all(|block| block.properties.is_stateless()) {
            for block in blocks.iter_mut().filter(|block| block.properties.is_stateless()) {
                block.properties.rereading = Rereading::Never;
            }
        }
        (!blocks.is_empty()).then(|| Self { blocks: blocks.into() })
    }

    pub fn blocks(&self) -> &[SourceBlock] {
        &self.blocks
    }

    /// Whether the file has them as a list, even of one.
    pub fn is_list(&self) -> bool {
        !self.first().name.is_empty()
    }

    /// All of them as one source.
    pub fn as_one(&self) -> Arc<dyn SourceConfig> {
        if self.is_list() { Arc::new(self.clone()) } else { self.first().config.clone() }
    }

    pub fn first(&self) -> &SourceBlock {
        &self.blocks[0]
    }

    pub fn named(&self, name: &str) -> Option<&SourceBlock> {
        self.blocks.iter().find(|block| block.name == name)
    }

    /// The source that a table comes from. For a table that none selects, it is the first.
    pub fn of(&self, table: &TableId) -> &SourceBlock {
        match &self.blocks[..] {
            [only] => only,
            blocks => blocks.iter().find(|block| block.selects(table)).unwrap_or(self.first()),
        }
    }

    pub fn selects(&self, table: &TableId) -> bool {
        self.blocks.iter().any(|block| block.selects(table))
    }

    /// Whether only a server knows the tables of some source.
    pub fn have_patterns(&self) -> bool {
        self.blocks.iter().any(SourceBlock::has_patterns)
    }

    /// Their types, with commas between them.
    pub fn type_names(&self) -> String {
        Vec::from_iter(self.blocks.iter().map(|block| block.type_name)).join(", ")
    }

    /// What the file's patterns must know of the prefixes.
    pub fn first_parts(&self) -> FirstParts {
        let mut parts = FirstParts::default();
        for block in self.blocks.iter() {
            let database = block.config.table_properties(&TableId::default()).database;
            if block.prefix == Prefix::None {
                // A source with no database of its own is matched only by a wildcard, and so by this name.
                parts.plain.push(database.filter(|name| !name.is_empty()).unwrap_or("database".to_owned()));
            } else {
                parts.prefixed.extend(block.prefix.part().map(str::to_owned).into_iter().chain(database));
            }
        }
        parts
    }

    /// The errors for two sources that would share a slot.
    pub fn check_holders(&self) -> Vec<Problem> {
        let mut holders = BTreeMap::new();
        let mut problems = Vec::new();
        for block in self.blocks.iter() {
            let Some(holder) = block.config.as_log_retention().map(|retention| retention.holder()) else { continue };
            if let Some(earlier) = holders.insert(holder.clone(), &block.name) {
                let problem = Problem::error(format!("the sources {earlier} and {} both have {holder}", block.name));
                problems.push(problem.at(block.place).fix("give each a `slot.name` of its own"));
            }
        }
        problems
    }

    /// The errors in the ids that the file alone tells.
    pub fn check_ids(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for block in self.blocks.iter().filter(|_| self.is_list()) {
            let (ids, longest): (Vec<TableId>, _) = match block.config.declared() {
                Declared::Tables(tables) => {
                    let ids = Vec::from_iter(tables.iter().map(|table| table.id.clone()));
                    let longest = ids.iter().map(|id| id.parts().len()).max().unwrap_or(0);
                    (ids, longest)
                }
                Declared::Patterns { tables, parts, .. } => {
                    (tables.patterns().iter().filter_map(|pattern| pattern.literal_id(parts)).collect(), parts)
                }
            };
            if let Some(part) = block.prefix.part().filter(|_| longest >= 3) {
                let problem = Problem::error("`table-id.prefix` would give an id a fourth part").at(block.place);
                problems.push(problem.fix(format!("write `{part}_`, which starts the first part")));
            }
            problems.extend(ids.iter().filter_map(|id| self.clash(block, &block.prefix.outer(id))));
        }
        problems
    }

    /// The error for a table of `block` that another source selects too. That one may get such a table at any time.
    pub(crate) fn clash(&self, block: &SourceBlock, id: &TableId) -> Option<Problem> {
        let selecting = Vec::from_iter(self.blocks.iter().filter(|other| other.selects(id)));
        let [first, second, ..] = selecting[..] else { return None };
        let problem = Problem::error(format!("the sources {} and {} both select {id}", first.name, second.name));
        let fix = format!(
            "set `table-id.prefix: {0}` in source {0}, or leave the table out of one of them with `tables.exclude`",
            second.name
        );
        block.selects(id).then(|| problem.with_code(Code::InvalidFile).at(second.place).of_table(id).fix(fix))
    }
}
