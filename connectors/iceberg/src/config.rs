//! The `sink` block of type `iceberg`.

use std::sync::Arc;

use pipeline_api::{Options, Place};

use crate::catalog::{CatalogConfig, WAREHOUSE};
use crate::help;
use crate::table::{Mode, Settings};

#[derive(Debug, Clone)]
pub struct IcebergConfig {
    /// The place in the file at which problems are reported.
    pub(crate) place: Place,
    pub(crate) catalog: CatalogConfig,
    pub(crate) settings: Arc<Settings>,
}

impl IcebergConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        options.explain(help::SINK);
        let catalog = CatalogConfig::read(options);
        let settings = Arc::new(Settings::read(options, pipeline));
        options.ignore(&["job.id.prefix", "sink.compaction.commit.parallelism"]);
        options.refuse(&["hadoop.conf."]);
        Self { place: options.place(WAREHOUSE), catalog, settings }
    }

    /// Where the sink writes, in words. Checkpoints store this text.
    pub(crate) fn describe(&self) -> String {
        let mode = match self.settings.mode {
            Mode::Upsert => "",
            Mode::Changelog => ", as changelogs",
            Mode::SoftDelete => ", with soft deletes",
        };
        format!("{}{mode}", self.catalog.destination)
    }
}
