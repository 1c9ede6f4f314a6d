//! Looks at the watermarks of tables that are joined, or at that of one table alone.

use std::time::Instant;

use pipeline_api::calendar::MICROS_PER_SECOND;

use super::table::Watermark;
use crate::time::BEGINNING;

/// A partition is paused when it is this far ahead, or its `delay` if that is longer.
const MIN_DRIFT: i64 = 600 * MICROS_PER_SECOND;

/// Logs what holds the slowest table's watermark, if that has stood still for a while.
pub fn report_stall(tables: &mut [&mut Watermark], now: Instant) {
    let partitions = tables.iter().flat_map(|table| table.partitions.values());
    let leading_time = partitions.map(|partition| partition.latest).max().unwrap_or(BEGINNING);
    let slowest = tables.iter_mut().filter(|table| !table.is_idle()).min_by_key(|table| table.value());
    if let Some(explanation) = slowest.and_then(|table| table.explain_stall(leading_time, now)) {
        tracing::warn!("{explanation}");
    }
}

/// Returns the partitions that are so far ahead of one with a backlog that reading them would only fill the state.
pub fn partitions_to_pause(tables: &mut [&mut Watermark]) -> Vec<u32> {
    let partitions = tables.iter().flat_map(|table| table.partitions.values());
    let slowest_time = partitions.filter(|partition| partition.has_backlog).map(|partition| partition.latest).min();

    let mut paused = Vec::new();
    for table in tables {
        let allowed_drift = table.delay.max(MIN_DRIFT);
        for (&index, partition) in &mut table.partitions {
            partition.is_paused = slowest_time.is_some_and(|slowest| partition.latest > slowest + allowed_drift);
            if partition.is_paused {
                paused.push(index);
            }
        }
    }
    paused
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::partition::PartitionTime;
    use super::super::table::tests::{observe, partition, watermark};
    use super::*;

    #[test]
    fn a_paused_partition_is_not_idle_however_long_it_waits() {
        let start = Instant::now();
        let mut watermark = watermark(2 * MIN_DRIFT, start);
        for now in [start, start + Duration::from_secs(3600)] {
            observe(&mut watermark, [partition("ahead", false, None), partition("behind", true, None)], now);
            assert_eq!(partitions_to_pause(&mut [&mut watermark]), [0]);
        }
        assert!(watermark.partitions.values().all(PartitionTime::holds_watermark));
    }
}
