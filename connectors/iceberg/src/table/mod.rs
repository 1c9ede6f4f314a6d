pub mod changelog;
pub mod history;
pub mod hourly_tags;
pub mod partition_values;
pub mod partitioner;
pub mod schema;
pub mod settings;
