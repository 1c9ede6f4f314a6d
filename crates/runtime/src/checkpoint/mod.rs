//! Checkpoints: what they hold, where they are kept, who owns them, and which one a run continues from.

mod contents;
mod decide;
mod files;
mod lease;
mod ledger;
mod queue;
mod requests;
mod savepoint;
mod sealed;
mod sections;
mod shards;
mod store;

pub use contents::{Checkpoint, ID_GAP, Rewind};
pub use decide::{Decider, decide, lost_markers};
pub use files::OpenFile;
pub use files::{SOURCE_STORE, SPOOLS};
pub use lease::{Lease, is_locked, last_owner};
pub use ledger::{Ledger, Turn};
pub use queue::{Boundary, Purpose, Queue, QueueContents, Segment, Stand};
pub use requests::{Request, Requests};
pub use savepoint::Savepoint;
pub use shards::{ShardCount, open_savepoint};
pub use store::{STATUS_FILE, Store, TABLE_LIST_FILE, newest, stored};
