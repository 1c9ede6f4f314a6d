//! The timestamps of the oplog.

use std::fmt;

use mongodb::bson::{Bson, Timestamp};
use serde::{Deserialize, Serialize};

/// Seconds since 1970 in the upper half, and a count within that second in the lower. All events of one transaction
/// share one, and no two transactions do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterTime(pub u64);

impl ClusterTime {
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// A resume token is the hex of a tag for timestamps, the time, and then what tells that time's events apart.
    pub fn of_resume_token(data: &str) -> Option<Self> {
        u64::from_str_radix(data.strip_prefix("82")?.get(..16)?, 16).ok().map(Self)
    }

    fn timestamp(self) -> Timestamp {
        Timestamp { time: (self.0 >> 32) as u32, increment: self.0 as u32 }
    }
}

impl From<Timestamp> for ClusterTime {
    fn from(timestamp: Timestamp) -> Self {
        Self(u64::from(timestamp.time) << 32 | u64::from(timestamp.increment))
    }
}

impl From<ClusterTime> for Bson {
    fn from(time: ClusterTime) -> Self {
        Self::Timestamp(time.timestamp())
    }
}

impl fmt::Display for ClusterTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Timestamp { time, increment } = self.timestamp();
        write!(f, "cluster time {time}:{increment}")
    }
}
