//! The sink contract.
//!
//! A [`SinkConfig`] is a `sink` block of the file. It answers questions and connects. A [`Sink`] is one connection,
//! which takes events and commits them. `docs/design.md` walks through a new sink.

mod abilities;
mod claims;
mod config;
mod kept;
mod marker;
mod rejected;
mod rows;
mod table;
mod writer;
mod writer_name;

pub use abilities::{
    Loss, PeekedRows, Redelivery, SinkFlinkExport, SinkIdentity, SinkPeek, SinkRewind, SinkVerify, TableMarkers,
};
pub use claims::Claims;
pub use config::{
    CommitMode, Contents, SinkConfig, SinkContext, SinkInspection, SinkProperties, SinkSharding, WrittenTables,
};
pub use kept::{KeptRows, Retention, Sweep};
pub use marker::{Marker, MarkerBasis};
pub use rejected::{RejectedRow, Rejections};
pub use rows::{RowEffect, SinkRow};
pub use table::{Rebuild, SinkTable, SourceName};
pub use writer::{Backlog, CommitPoint, Damage, Prepared, Sink, SinkFiles};
pub use writer_name::{WriterName, read_name_part};
