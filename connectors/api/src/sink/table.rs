//! A table as the plan hands it to a sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::ArrayRef;
use serde::{Deserialize, Serialize};

use super::Retention;
use crate::{ChangeMode, Condition, NativeType, TableId, TableSchema};

/// One table that a sink must hold, after transforms and routes.
#[derive(Debug, Clone, PartialEq)]
pub struct SinkTable {
    /// Every event of the table has this schema, until the next [`crate::Sink::start`].
    pub schema: Arc<TableSchema>,
    /// The tables that are routed to it. There are several if a route merges them.
    pub origins: Vec<TableId>,
    /// What tells each origin's rows from all others in the table. An origin has no entry if nothing does.
    pub origin_rows: BTreeMap<TableId, Vec<Condition>>,
    pub source: SourceName,
    pub change_mode: ChangeMode,
    /// Rows that the source has deleted stay on purpose, so a re-snapshot removes no old row.
    pub keeps_deleted_rows: bool,
    /// Only the inserts of its origins are captured, so no change looks for an old row by a key that the row lacks.
    pub is_append_only: bool,
    pub retention: Retention,
    /// Terms such as `region` or `day(placed_at)`.
    pub partition_keys: Vec<String>,
    /// The columns whose value in an old row is not the one that was delivered, such as `NOW()`. Never all of them.
    pub unstable_columns: Vec<String>,
    /// The columns that a rule with `masks` computes in another way than before this [`crate::Sink::start`].
    pub edited_columns: Vec<String>,
    /// The source's comments, by column id.
    pub comments: BTreeMap<u32, String>,
    /// By column id, the source's own type of each column that passes unchanged, and has one type in all origins. Only a
    /// sink that [reads hints](crate::SinkProperties::reads_hints) gets these.
    pub native_types: BTreeMap<u32, NativeType>,
    /// By column id, the one value that every row so far has in a column which this [`crate::Sink::start`] adds. The
    /// source does not send those rows again. Only a sink that [can fill](crate::SinkConfig::can_fill) a column gets this.
    pub defaults: BTreeMap<u32, ArrayRef>,
    /// The table of the sink that has this one's rows so far, since their only origin has been renamed. Only a sink that
    /// [can rename](crate::SinkConfig::can_rename) gets this, at one [`crate::Sink::start`].
    pub renamed_from: Option<TableId>,
    /// A digest of the rules that hide columns of its origins. It is empty if no rule does.
    pub masks: String,
    /// The user has asked for a re-snapshot, so the sink may give up rows that it holds and cannot keep.
    pub is_renewed: bool,
    /// Only a sink that [can rebuild](crate::SinkProperties::can_rebuild) gets this. While it is set, the sink commits
    /// the table's schema and rows out of its readers' sight. The first [`crate::Sink::start`] without it shows them all
    /// at once.
    pub rebuild: Option<Rebuild>,
}

impl SinkTable {
    /// The table without what holds for one start only.
    pub fn once_started(&self) -> Self {
        Self {
            is_renewed: false,
            edited_columns: Vec::new(),
            rebuild: self.rebuild.map(|_| Rebuild::Continued),
            defaults: BTreeMap::new(),
            renamed_from: None,
            ..self.clone()
        }
    }
}

/// How a table's rebuild stands at one [`crate::Sink::start`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rebuild {
    /// The new table begins with the rows of the old one, or goes on with those that it has.
    Continued,
    /// Every row is about to come again. So the new table may begin with none, and take any change of type.
    Restarted,
}

/// Where a pipeline's rows come from, for formats that name it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SourceName {
    /// See [`crate::SourceProperties::product`].
    pub product: &'static str,
    /// The database of the pipeline's first table.
    pub database: Option<String>,
}
