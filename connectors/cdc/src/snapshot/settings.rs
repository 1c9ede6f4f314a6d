//! The sizes and limits of a snapshot.

use std::path::PathBuf;

use pipeline_api::SourceContext;

use crate::options::CaptureOptions;

const MAX_RANGE_BYTES: usize = 10 << 20;
/// The size that all open ranges together aim at. Each may take twice its part for rows, and as much for changes.
const OPEN_RANGES_BYTES: usize = 3 * MAX_RANGE_BYTES;

/// The size that a range aims at, which is the smaller of the two.
#[derive(Debug, Clone, Copy)]
pub struct RangeSize {
    pub rows: u64,
    pub bytes: usize,
}

pub struct Settings {
    /// The folder for the spools of tables with no key. It must exist, and the snapshot removes any other file in it.
    pub folder: PathBuf,
    /// How many queries may run at once.
    pub parallelism: usize,
    pub range_size: RangeSize,
    pub rows_per_second: Option<u64>,
    /// Whether the startup mode allows a re-snapshot that nobody has asked for.
    pub copies: bool,
    /// Whether a sink holds rows that would lack a new column's default.
    pub backfills: bool,
    pub options: CaptureOptions,
}

impl Settings {
    /// `copies` becomes [`Self::copies`].
    pub fn new(context: &SourceContext, options: &CaptureOptions, copies: bool) -> Self {
        let open_ranges_bytes = context.budget.part(OPEN_RANGES_BYTES) + context.budget.surplus() / 16;
        let bytes = (open_ranges_bytes / (context.parallelism + 1)).min(MAX_RANGE_BYTES);

        Self {
            folder: context.folder.to_owned(),
            parallelism: context.parallelism,
            range_size: RangeSize { rows: options.range_rows, bytes },
            rows_per_second: options.rows_per_second,
            copies,
            backfills: context.backfills,
            options: options.clone(),
        }
    }
}
