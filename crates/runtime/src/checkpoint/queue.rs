//! What a checkpoint holds of a follower: the events that wait for it, and where it stands among them.

use pipeline_api::journal::Extent;
use pipeline_api::section::Section;
use pipeline_api::{CommitPoint, RejectedRow};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A place in a queue is the number of bytes that came before it, since the queue was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Queue {
    pub contents: QueueContents,
    /// The sink has committed everything up to here.
    pub settled: Stand,
    /// A commit that is prepared, and that may or may not have happened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Stand>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct QueueContents {
    /// The files with the frames, oldest first. The last frame is a boundary.
    pub segments: Vec<Segment>,
    /// The place after the last frame.
    pub end: u64,
    /// The latest checkpoint. No event lies between the last frame and this.
    pub head: Boundary,
    /// The files with the sink's tables, from those of its settled commit to those of the latest plan.
    pub tables: Vec<Extent>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Segment {
    /// The place of its first frame.
    pub start: u64,
    pub extent: Extent,
    /// The intake may still append to it.
    #[serde(skip)]
    pub is_open: bool,
}

/// A checkpoint as a follower sees it: a point of the stream at which it may commit.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Boundary {
    pub checkpoint: u64,
    pub position: Value,
    /// See [`pipeline_api::Step::offset`].
    pub offset: u64,
    /// The log held nothing more at this time, if that is known.
    pub time: Option<f64>,
    /// The checkpoint's digest, if a run could go on from its marker alone.
    pub digest: Option<String>,
    pub is_behind: bool,
    /// See [`CommitPoint`] for these two.
    #[serde(default)]
    pub is_copying: bool,
    pub splits_transaction: bool,
    pub purpose: Purpose,
}

/// What a checkpoint is taken for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// It covers events, and a follower commits it only if its own interval is over.
    #[default]
    Changes,
    /// Nothing has been written. It only moves the position, so that the source can let go of its log.
    Position,
    /// A plan or a session starts or ends with it. No sink may commit the events on its two sides together.
    Barrier,
}

/// One commit of a follower.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stand {
    /// The commit holds the events before this place.
    pub place: u64,
    pub boundary: Boundary,
    /// The file with the tables that the sink has there. There is none before its first start as a follower.
    pub tables: Option<Extent>,
    /// The id in its marker. It is absent where the sink's marker is not known, as after a rewind.
    pub marker: Option<u64>,
    /// See [`pipeline_api::Prepared`] for these.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub state: Value,
    #[serde(skip)]
    pub sections: Vec<Section>,
    pub files: Vec<String>,
    #[serde(skip)]
    pub spent_files: Vec<String>,
    pub has_backlogs: bool,
    /// Once the commit is settled, these move to [`super::Checkpoint::rejected`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected: Vec<RejectedRow>,
}

impl Boundary {
    pub fn commit_point(&self) -> CommitPoint {
        CommitPoint { is_copying: self.is_copying, splits_transaction: self.splits_transaction }
    }

    /// Whether a marker of this would say more than one of `earlier`, even with no event between the two.
    pub fn adds_to(&self, earlier: &Self) -> bool {
        self.position != earlier.position || (self.digest.is_some() && self.digest != earlier.digest)
    }
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.start + self.extent.length()
    }
}

impl Queue {
    /// The queue of a sink that has committed everything up to `boundary`.
    pub fn new(boundary: Boundary, state: Value) -> Self {
        let contents = QueueContents { segments: Vec::new(), end: 0, head: boundary.clone(), tables: Vec::new() };
        Self { contents, settled: Stand { boundary, state, ..Stand::default() }, pending: None }
    }

    /// How many bytes wait for the sink's commit.
    pub fn bytes(&self) -> u64 {
        self.contents.end.saturating_sub(self.settled.place)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes() == 0 && self.pending.is_none()
    }

    pub fn stands(&self) -> impl DoubleEndedIterator<Item = &Stand> {
        std::iter::once(&self.settled).chain(&self.pending)
    }

    pub fn files(&self) -> impl Iterator<Item = &String> {
        let journals = self.contents.segments.iter().map(|segment| &segment.extent).chain(&self.contents.tables);
        journals.map(|extent| &extent.file).chain(self.stands().flat_map(|stand| &stand.files))
    }
}
