//! Which rules, operators and sinks each table meets. This goes by names alone, so it needs no server.
//!
//! Every number in here is an index into one of the lists of the [`crate::config::Pipeline`].

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Place, TableId};
use pipeline_sources::SourceBlock;

use crate::config::Pipeline;

#[derive(Debug, Clone, Default)]
pub struct Topology {
    /// The tables before the routes.
    pub streams: BTreeMap<TableId, Stream>,
    /// The operators that have found their inputs. Each comes after those that it reads.
    pub operators: Vec<OperatorNode>,
    /// The named transforms that have found their inputs, in the order of the steps.
    pub branches: Vec<BranchNode>,
    /// The operators and the named transforms together. Each comes after those that it reads.
    pub steps: Vec<Step>,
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
    /// A named transform makes the table. It has the watermark that names it, or else the one that its inputs share.
    Branch {
        branch: usize,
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
    /// The named transforms that read it.
    pub branches: Vec<usize>,
}

/// What makes a table out of others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Operator(usize),
    Branch(usize),
}

/// A named transform with the tables that it reads.
#[derive(Debug, Clone)]
pub struct BranchNode {
    pub index: usize,
    pub name: TableId,
    pub inputs: Vec<TableId>,
    /// See [`pipeline_operators::transform::BranchRule::is_union`].
    pub is_union: bool,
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
            Self::Source { .. } | Self::Branch { .. } | Self::DeadLetters => None,
        }
    }

    /// The step that makes the table.
    pub fn step(self) -> Option<Step> {
        if let Self::Branch { branch, .. } = self {
            Some(Step::Branch(branch))
        } else {
            self.operator().map(Step::Operator)
        }
    }

    /// The transform of a table of the source.
    pub fn transform(self) -> Option<usize> {
        if let Self::Source { transform, .. } = self { transform } else { None }
    }

    pub fn watermark(self) -> Option<usize> {
        if let Self::Source { watermark, .. } | Self::Branch { watermark, .. } = self { watermark } else { None }
    }
}

impl Stream {
    /// Whether a step reads the table.
    pub fn is_read(&self) -> bool {
        !self.readers.is_empty() || !self.branches.is_empty()
    }

    pub fn reading_steps(&self) -> impl Iterator<Item = Step> {
        let operators = self.readers.iter().map(|reader| Step::Operator(reader.operator));
        operators.chain(self.branches.iter().copied().map(Step::Branch))
    }
}

impl Step {
    /// The id of the table that it makes.
    pub fn name(self, pipeline: &Pipeline) -> &TableId {
        match self {
            Self::Operator(index) => &pipeline.operators[index].name,
            Self::Branch(index) => &pipeline.branches[index].name,
        }
    }

    /// Messages call it this, as in `window per_card`.
    pub fn title(self, pipeline: &Pipeline) -> String {
        match self {
            Self::Operator(index) => pipeline.operators[index].title(),
            Self::Branch(index) => pipeline.branches[index].title(),
        }
    }

    pub fn place(self, pipeline: &Pipeline) -> Place {
        match self {
            Self::Operator(index) => pipeline.operators[index].place,
            Self::Branch(index) => pipeline.branches[index].name_place,
        }
    }
}

impl Topology {
    /// The tables that a step reads. There are none if it has not found them.
    pub fn inputs_of(&self, step: Step) -> &[TableId] {
        match step {
            Step::Operator(index) => self.inputs(index),
            Step::Branch(index) => {
                self.branches.iter().find(|node| node.index == index).map_or(&[], |node| &node.inputs)
            }
        }
    }

    /// The named transform that makes this table.
    pub fn branch(&self, id: &TableId) -> Option<&BranchNode> {
        self.branches.iter().find(|node| node.name == *id)
    }

    /// The table whose events this one gets one for one, through named transforms that are no unions. That is the table
    /// itself, unless such a transform makes it.
    pub fn followed<'a>(&'a self, id: &'a TableId) -> &'a TableId {
        match self.branch(id).filter(|node| !node.is_union).and_then(|node| node.inputs.first()) {
            Some(input) => self.followed(input),
            None => id,
        }
    }

    /// Whether the table has an operator's results, and that operator may give them an event time.
    pub fn may_have_result_time(&self, pipeline: &Pipeline, id: &TableId) -> bool {
        let origin = self.streams[self.followed(id)].origin;
        matches!(origin, Origin::Results { operator } if pipeline.operators[operator].gives_event_time())
    }

    /// The table itself, and all that it is made of through any steps.
    pub fn ancestors(&self, pipeline: &Pipeline, id: &TableId) -> BTreeSet<TableId> {
        let mut ancestors = BTreeSet::from([id.clone()]);
        for &step in self.steps.iter().rev() {
            if ancestors.iter().any(|id| self.streams[id].origin.step() == Some(step)) {
                ancestors.insert(step.name(pipeline).clone());
                ancestors.extend(self.inputs_of(step).iter().cloned());
            }
        }
        ancestors
    }

    /// The sources' tables that this one is made of.
    pub fn source_tables(&self, pipeline: &Pipeline, id: &TableId) -> BTreeSet<TableId> {
        let mut tables = self.ancestors(pipeline, id);
        tables.retain(|id| self.streams[id].origin.is_source());
        tables
    }

    /// The sources that this table is made of, in the order of the file. For a table of none, these are all sources.
    pub fn sources_of<'a>(&self, pipeline: &'a Pipeline, id: &TableId) -> Vec<&'a SourceBlock> {
        let sources = &pipeline.sources;
        let tables = match sources.is_list() && self.streams.contains_key(id) {
            true => self.source_tables(pipeline, id),
            false => BTreeSet::new(),
        };
        let is_used =
            |block: &&SourceBlock| tables.is_empty() || tables.iter().any(|id| sources.of(id).name == block.name);
        sources.blocks().iter().filter(is_used).collect()
    }

    /// The tables that named transforms make this one of, and that are not made by one themselves.
    pub fn roots(&self, id: &TableId) -> BTreeSet<TableId> {
        let mut roots = BTreeSet::from([id.clone()]);
        for node in self.branches.iter().rev() {
            if roots.remove(&node.name) {
                roots.extend(node.inputs.iter().cloned());
            }
        }
        roots
    }

    /// The tables that an operator reads. There are none if it has not found them.
    pub fn inputs(&self, operator: usize) -> &[TableId] {
        self.operators.iter().find(|node| node.index == operator).map_or(&[], |node| &node.inputs)
    }
}
