//! `pipeline.memory`, from which every queue and buffer takes its size.

use crate::{Code, Error, TableId};

const DEFAULT_BYTES: usize = 512 << 20;
/// With both sinks, most of what a snapshot takes stays however small the queues are.
const LEAST_BYTES: usize = 320 << 20;
const MOST_BYTES: usize = 1 << 40;
const ROW_COPIES: usize = 8;
/// The program, its clients and what else does not shrink with the budget.
const FIXED_BYTES: usize = 96 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MemoryBudget {
    bytes: usize,
    /// How many sources have buffers of their own within it.
    sharers: usize,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        Self { bytes: DEFAULT_BYTES, sharers: 1 }
    }
}

impl MemoryBudget {
    /// `512MB`, `2 gb` or `1Gi`. The units are powers of 1024, as in Flink.
    pub fn parse(text: &str) -> Result<Self, String> {
        let bytes = parse_size(text).filter(|bytes| (LEAST_BYTES..=MOST_BYTES).contains(bytes));
        bytes
            .map(|bytes| Self { bytes, sharers: 1 })
            .ok_or_else(|| "write a whole number of MB or GB, from 320MB to 1024GB".to_owned())
    }

    /// The bytes of the largest row that is taken. A row is in memory several times over on its way to a sink.
    pub fn largest_row(self) -> usize {
        self.bytes / ROW_COPIES
    }

    /// For a row that is larger than that.
    pub fn refuse_row(self, table: &TableId, bytes: usize) -> Error {
        let megabytes = bytes.div_ceil(1 << 20);
        let limit = self.megabytes();
        let message = format!(
            "a row of {table} takes {megabytes} MB, and a row may take an eighth of `pipeline.memory`, which is {limit} MB"
        );
        let fix = format!("set `pipeline.memory: {}MB`, and run again", (megabytes + 1) * ROW_COPIES);
        Error::new(Code::TooLarge, message).with_fix(fix).of_row(table)
    }

    pub fn megabytes(self) -> usize {
        self.bytes >> 20
    }

    /// The size of something that has this `usual` size with the default budget. It shrinks, and never grows.
    pub fn part(self, usual: usize) -> usize {
        (usual * ((self.bytes.min(DEFAULT_BYTES) - FIXED_BYTES) >> 20)
            / ((DEFAULT_BYTES - FIXED_BYTES) >> 20)
            / self.sharers)
            .max(1)
    }

    /// The bytes beyond the default, for what gains by growing.
    pub fn surplus(self) -> usize {
        self.bytes.saturating_sub(DEFAULT_BYTES) / self.sharers
    }

    /// The budget for each of several sources. The largest row stays, since they emit one at a time.
    pub fn shared_by(self, sharers: usize) -> Self {
        Self { sharers, ..self }
    }
}

/// The bytes in a whole number of MB or GB.
pub fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(0));
    let unit = match unit.trim() {
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        _ => None,
    };
    number.parse::<usize>().ok().zip(unit).and_then(|(number, unit)| number.checked_mul(unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_read_in_any_usual_spelling_and_shrinks_the_parts() {
        let megabytes = |text| MemoryBudget::parse(text).ok().map(MemoryBudget::megabytes);
        assert_eq!(["512MB", " 2 gb", "1Gi", "408m"].map(megabytes), [512, 2048, 1024, 408].map(Some));
        assert_eq!(["512", "256MB", "1.5GB", "MB", "99999999999999GB", ""].map(megabytes), [None; 6]);
        assert_eq!(["408MB", "512MB", "8GB"].map(|text| MemoryBudget::parse(text).unwrap().part(100)), [75, 100, 100]);
    }
}
