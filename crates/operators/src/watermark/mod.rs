//! Watermarks: how far the event time of a table has come.
//!
//! `rule` has the `watermark` block. `table` computes a table's watermark from the times of each `partition`. `group`
//! looks at tables that are joined, and `status` is what users are shown.

mod group;
mod partition;
mod rule;
mod status;
mod table;

pub use group::{partitions_to_pause, report_stall};
pub use partition::IndexedPartition;
pub use rule::WatermarkRule;
pub use status::{PartitionWatermark, WatermarkStatus};
pub use table::{StoredWatermark, Timeline, Watermark};
