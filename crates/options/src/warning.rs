//! The ids of warnings. Files acknowledge them by name, so a name never changes.

use serde::{Serialize, Serializer};

macro_rules! warnings {
    ($($variant:ident = $name:literal),* $(,)?) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Warning {
            $($variant),*
        }

        impl Warning {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }
        }
    };
}

warnings! {
    BinlogRetention = "binlog-retention",
    CascadingKey = "cascading-key",
    Collation = "collation",
    FailoverGap = "failover-gap",
    FlinkFunction = "flink-function",
    FlinkLike = "flink-like",
    FlinkNull = "flink-null",
    GeneratedColumn = "generated-column",
    IncompleteReplay = "incomplete-replay",
    MarkerReplication = "marker-replication",
    MarkerRetention = "marker-retention",
    MergedKeys = "merged-keys",
    MissingColumn = "missing-column",
    NeedsCopy = "needs-copy",
    NoReplicaIdentity = "no-replica-identity",
    NotCaptured = "not-captured",
    SlotInUse = "slot-in-use",
    SlotNearlyLost = "slot-nearly-lost",
    SinkTriggers = "sink-triggers",
    StatementLogging = "statement-logging",
    UnboundedState = "unbounded-state",
    UnmaskedColumn = "unmasked-column",
    UnmatchedPattern = "unmatched-pattern",
    UnreadableTopic = "unreadable-topic",
    UnstableRows = "unstable-rows",
}

impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
