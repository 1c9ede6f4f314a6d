//! Reads a pipeline file into a [`Pipeline`], and finds all of its problems at once.
//!
//! `load` takes the text through `yaml`, `expand` and `blocks`, in that order. `settings`, `route` and `policy` each read
//! one kind of block, `pace` sets the sinks' intervals, and `connectors` finds the reader of a `source` or `sink` block. `document` prepares problems for
//! display, and `json_schema` describes the file to editors, with the texts in `help`.

mod blocks;
mod connectors;
mod document;
mod expand;
mod help;
mod json_schema;
mod load;
mod pace;
mod pipeline;
mod policy;
mod route;
mod settings;
mod sources;
pub mod yaml;

pub use connectors::{Connectors, DisabledConnector, Reader, Role};
pub use document::Document;
pub use expand::references;
pub use json_schema::json_schema;
pub use load::{Loaded, load, load_as, read};
pub use pipeline::{DeadLetterTable, Pipeline, Sharding, SinkBlock};
pub use policy::{Behavior, Policy, SchemaChangeAction, SchemaChangeKind};
pub use route::Route;
pub use settings::parse_address;
