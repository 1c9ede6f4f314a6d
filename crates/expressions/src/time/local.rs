//! Local times, within the years that date functions accept.

use std::ops::Range;

use pipeline_core::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND};
use pipeline_core::{ColumnType, Values};

use super::zone::Zone;
use crate::error::Cause;

/// The years 1 to 9999. Infinities and MySQL's zero dates lie outside.
const VALID_MICROS: Range<i64> = -62_135_596_800 * MICROS_PER_SECOND..253_402_300_800 * MICROS_PER_SECOND;

pub fn in_range(micros: i64) -> Result<i64, Cause> {
    if VALID_MICROS.contains(&micros) { Ok(micros) } else { Err("the date is not within the years 1 to 9999") }
}

#[derive(Debug, Clone, Copy)]
pub struct LocalTime {
    pub micros: i64,
    /// Only a local time that was made from an instant has a zone.
    pub zone: Option<Zone>,
    /// How many microseconds the zone is ahead of UTC at this time, or 0 if there is no zone.
    pub offset: i64,
}

impl LocalTime {
    pub fn without_zone(micros: i64) -> Result<Self, Cause> {
        Ok(Self { micros: in_range(micros)?, zone: None, offset: 0 })
    }

    pub fn at(instant: i64, zone: Zone) -> Result<Self, Cause> {
        let offset = zone.offset_at(instant);
        Ok(Self { micros: in_range(instant.saturating_add(offset))?, zone: Some(zone), offset })
    }

    /// A local time without a zone counts as UTC.
    pub fn instant(self) -> i64 {
        self.micros - self.offset
    }
}

/// Writes a local time as a value of `ty`, which is a date, a time or a timestamp.
pub fn push_local_time(local: i64, ty: &ColumnType, zone: Zone, out: &mut Values) -> Result<(), Cause> {
    let local = in_range(local)?;
    out.push_integer(match ty {
        ColumnType::Date => local.div_euclid(MICROS_PER_DAY),
        ColumnType::Time => local.rem_euclid(MICROS_PER_DAY),
        ColumnType::TimestampTz => zone.instant_of(local),
        _ => local,
    })
}
