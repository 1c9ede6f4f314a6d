//! A watermark as `pipeline status` shows it. The field names are part of its JSON output.

use serde::{Deserialize, Serialize};

/// A table's watermark, and those of its partitions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WatermarkStatus {
    /// The watermark in seconds since 1970, or `None` while there is none.
    pub time: Option<f64>,
    pub partitions: Vec<PartitionWatermark>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartitionWatermark {
    /// The name is empty for a table that is one log.
    pub name: String,
    /// The watermark in seconds since 1970, or `None` before the partition's first row.
    pub time: Option<f64>,
    pub idle: bool,
}

impl WatermarkStatus {
    /// Adds further partitions of the same table. The earlier of the two watermarks counts.
    pub fn merge(&mut self, other: Self) {
        self.time = self.time.zip(other.time).map(|(own, other)| own.min(other));
        self.partitions.extend(other.partitions);
    }
}
