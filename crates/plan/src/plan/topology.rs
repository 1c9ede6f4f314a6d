//! Which rules, operators and sinks each table meets. This goes by names alone, so it needs no server.
//!
//! Every number in here is an index into one of the lists of the [`crate::config::Pipeline`].

use std::collections::BTreeMap;

use pipeline_api::{Place, TableId};

#[derive(Debug, Clone, Default)]
pub struct Topology {
    /// The tables before the routes.
    pub streams: BTreeMap<TableId, Stream>,
    /// The operators that have found their inputs. Each comes after those that it reads.
    pub operators: Vec<OperatorNode>,
    /// The tables after the routes.
    pub targets: BTreeMap<TableId, Target>,
}

/// How much is known of the source's tables. That decides whether a rule which matches none is reported.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Knowledge {
    /// All tables are known, so such a rule is an error.
    Complete,
    /// All tables are known, but the pipeline has run. Tables come and go with no edit, and that must not stop it.
    Running,
    /// Only the tables that the file names without wildcards are known.
    Literals,
    /// Some tables are paused, and the operators that read them are left out.
    Partial,
    /// The file has errors, which may be why something is missing.
    Doubtful,
}

/// Where a table's rows come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    /// The source has the table, and these are the first rules that match it.
    Source {
        transform: Option<usize>,
        watermark: Option<usize>,
    },
    /// The table holds an operator's results.
    Results {
        operator: usize,
    },
    /// The table holds the rows that came too late for one input of an operator.
    Late {
        operator: usize,
        input: usize,
    },
    DeadLetters,
}

/// A table before the routes.
#[derive(Debug, Clone)]
pub struct Stream {
    pub origin: Origin,
    /// The table's ids after the routes.
    pub targets: Vec<TableId>,
    pub readers: Vec<StreamReader>,
}

/// An operator that reads a table, and as which of its inputs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StreamReader {
    pub operator: usize,
    pub input: usize,
}

/// An operator with the tables that it reads.
#[derive(Debug, Clone)]
pub struct OperatorNode {
    pub index: usize,
    pub inputs: Vec<TableId>,
}

/// A table after the routes.
#[derive(Debug, Clone, Default)]
pub struct Target {
    /// The tables that are routed to it.
    pub origins: Vec<TableId>,
    pub sinks: Vec<usize>,
    /// The first route to it that does not say `keys-disjoint`.
    pub overlapping_route: Option<Place>,
}

impl Origin {
    pub fn is_source(self) -> bool {
        matches!(self, Self::Source { .. })
    }

    /// The operator that makes the table.
    pub fn operator(self) -> Option<usize> {
        match self {
            Self::Results { operator } | Self::Late { operator, .. } => Some(operator),
            Self::Source { .. } | Self::DeadLetters => None,
        }
    }

    /// The transform of a table of the source.
    pub fn transform(self) -> Option<usize> {
        if let Self::Source { transform, .. } = self { transform } else { None }
    }

    /// The watermark rule of a table of the source.
    pub fn watermark(self) -> Option<usize> {
        if let Self::Source { watermark, .. } = self { watermark } else { None }
    }
}

impl Stream {
    /// Whether an operator reads the table.
    pub fn is_read(&self) -> bool {
        !self.readers.is_empty()
    }
}

impl Topology {
    /// The tables that an operator reads. There are none if it has not found them.
    pub fn inputs(&self, operator: usize) -> &[TableId] {
        self.operators.iter().find(|node| node.index == operator).map_or(&[], |node| &node.inputs)
    }
}
