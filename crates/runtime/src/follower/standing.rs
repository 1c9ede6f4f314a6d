//! How one follower stands. Its intake, its worker and the engine share this, and hear of each other's changes.
//!
//! **Invariant.** A file is handed over for removal only with a checkpoint that no longer names it.
//!
//! **Crashes.** Nothing of this outlasts a session. Files that were left over are removed when the next one starts.

use std::sync::Arc;

use tokio::sync::watch;

use crate::checkpoint::{Boundary, Checkpoint, Queue, QueueContents, Stand};
use crate::monitor::{LogPoint, Monitor};

pub struct Follower {
    pub key: String,
    pub standing: watch::Sender<Standing>,
    pub monitor: Arc<Monitor>,
}

pub struct Standing {
    /// Its contents are those of the last checkpoint that has been committed.
    pub queue: Queue,
    /// The contents for the checkpoint that is being committed.
    pub sealed: Option<QueueContents>,
    /// The last boundary that the sink has marked in this session.
    pub marked: Option<Boundary>,
    /// The sink is connected, and has its tables.
    pub is_started: bool,
    /// The tables have changed, and the pending commit must wait for the checkpoint that says so.
    pub awaits_checkpoint: bool,
    /// The session is ending, so the sink is to commit all that it has, and the last position.
    pub is_draining: bool,
    pub spent_files: Vec<String>,
}

impl Follower {
    pub fn new(key: &str, queue: Queue, monitor: Arc<Monitor>) -> Self {
        let standing = Standing {
            queue,
            sealed: None,
            marked: None,
            is_started: false,
            awaits_checkpoint: false,
            is_draining: false,
            spent_files: Vec::new(),
        };
        let follower = Self { key: key.to_owned(), standing: watch::Sender::new(standing), monitor };
        follower.show_commit(&follower.standing.borrow().queue);
        follower
    }

    pub async fn wait_until(&self, condition: impl Fn(&Standing) -> bool) {
        // This fails only once the sender is gone, which `self` holds.
        let _ = self.standing.subscribe().wait_for(condition).await;
    }

    /// Gives a checkpoint this follower's part. Returns the files that can be removed once that is committed.
    pub fn add_to(&self, checkpoint: &mut Checkpoint) -> Vec<String> {
        let mut spent_files = Vec::new();
        self.standing.send_modify(|standing| {
            checkpoint.rejected.append(&mut standing.queue.settled.rejected);
            let mut queue = standing.queue.clone();
            if let Some(sealed) = &standing.sealed {
                queue.contents = sealed.clone();
            }
            let passed = passed_files(&queue);
            for contents in standing.sealed.iter_mut().chain([&mut standing.queue.contents, &mut queue.contents]) {
                contents.segments.retain(|segment| !passed.contains(&segment.extent.file));
                contents.tables.retain(|extent| !passed.contains(&extent.file));
            }
            spent_files = [std::mem::take(&mut standing.spent_files), passed].concat();
            checkpoint.set_queue(&self.key, queue);
        });
        spent_files
    }

    /// Lets the worker read what has been sealed, since its checkpoint counts now.
    pub fn publish(&self) {
        self.standing.send_modify(|standing| {
            let Some(sealed) = standing.sealed.take() else { return };
            standing.queue.contents = sealed;
            standing.awaits_checkpoint = false;
            self.monitor.figures().queued(&self.key, standing.queue.bytes());
        });
    }

    /// Takes `stand` as committed, and forgets any other commit that was pending.
    pub fn settle(&self, mut stand: Stand, is_marked: bool) {
        self.standing.send_modify(|standing| {
            standing.spent_files.append(&mut stand.spent_files);
            if is_marked {
                standing.marked = Some(stand.boundary.clone());
            }
            // A checkpoint may have taken over the rejected rows of a commit that is settled a second time.
            if stand.marker == standing.queue.settled.marker {
                stand.rejected.clear();
            }
            stand.rejected.append(&mut standing.queue.settled.rejected);
            standing.queue.settled = stand;
            standing.queue.pending = None;
            self.show_commit(&standing.queue);
        });
    }

    fn show_commit(&self, queue: &Queue) {
        let Boundary { offset, time, .. } = queue.settled.boundary;
        self.monitor.figures().followed(&self.key, LogPoint { offset, time }, queue.bytes());
    }
}

/// The files that the settled commit has left behind.
fn passed_files(queue: &Queue) -> Vec<String> {
    let Queue { contents, settled, .. } = queue;
    let closed = contents.segments.iter().filter(|segment| !segment.is_open);
    let segments = closed.filter(|segment| segment.end() <= settled.place).map(|segment| &segment.extent);
    let current = contents.tables.iter().position(|extent| Some(extent) == settled.tables.as_ref());
    segments.chain(&contents.tables[..current.unwrap_or(0)]).map(|extent| extent.file.clone()).collect()
}

impl Standing {
    pub fn is_drained(&self) -> bool {
        let Queue { contents, settled, .. } = &self.queue;
        self.is_started && self.queue.is_empty() && !contents.head.adds_to(&settled.boundary)
    }
}
