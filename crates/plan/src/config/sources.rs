//! Reads the `source` block, or the list of them.

use pipeline_api::{Declared, KeyKind, Options, Problem};
use pipeline_sources::{Prefix, SourceBlock};

use super::connectors::Connectors;

pub const PREFIX: &str = "table-id.prefix";
const LONGEST_NAME: usize = 32;

pub struct SourceReader<'a> {
    pub connectors: &'a Connectors,
    pub pipeline: &'a str,
    pub is_list: bool,
    pub blocks: Vec<SourceBlock>,
    /// See [`super::Pipeline::is_complete`].
    pub is_complete: bool,
}

impl SourceReader<'_> {
    /// Adds a block, unless it has an error that leaves no sense in it.
    pub fn read(&mut self, options: &mut Options) -> Option<()> {
        let name = if self.is_list { self.read_name(options) } else { Some(String::new()) };
        let label = |type_name: &str| self.label(type_name, name.as_deref().unwrap_or_default());
        let source = self.connectors.read_source(options, label)?;
        let prefix = options.parsed(PREFIX, KeyKind::Text, Prefix::parse);
        if prefix.is_some() && !self.is_list {
            let problem = Problem::error(format!("`{PREFIX}` is for a list of sources"));
            options.report(PREFIX, problem.fix("make `source` a list; or give the tables other ids with a `route`"));
        }

        let listed_tables = options.node("tables").map_or(0, |node| node.items().len());
        self.is_complete &= match source.config.declared() {
            Declared::Tables(tables) => listed_tables > 0 && tables.len() == listed_tables,
            Declared::Patterns { tables, .. } => !tables.patterns().is_empty(),
        };
        let name = name?;
        self.blocks.push(SourceBlock {
            label: self.label(source.type_name, &name),
            name,
            type_name: source.type_name,
            place: options.place("name"),
            prefix: prefix.filter(|_| self.is_list).unwrap_or_default(),
            properties: source.config.properties(),
            config: source.config.into(),
            last_outage: Default::default(),
        });
        Some(())
    }

    /// The name is that of folders, and part of a replication slot's.
    fn read_name(&self, options: &mut Options) -> Option<String> {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
        let is_valid = |name: &str| (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain);
        let fix = format!("write up to {LONGEST_NAME} letters, digits, `_` and `-`");
        let name = options.require("name", "shop").text_where("name", is_valid, &fix)?;

        let normal = |name: &str| name.to_lowercase().replace('-', "_");
        if let Some(earlier) = self.blocks.iter().find(|earlier| normal(&earlier.name) == normal(&name)) {
            let problem = Problem::error(format!("an earlier source has the name {}", earlier.name));
            options.report("name", problem.fix("give each source a name of its own"));
            return None;
        }
        Some(name)
    }

    /// The first source of a type is named as a single source is, so it keeps its slot when others are added.
    fn label(&self, type_name: &str, name: &str) -> String {
        match self.blocks.iter().any(|earlier| earlier.type_name == type_name) {
            true => format!("{}_{name}", self.pipeline),
            false => self.pipeline.to_owned(),
        }
    }
}
