//! What the sink offers beyond writing: `read` serves `verify` and `peek`, and `state` savepoints and shards.

mod read;
mod state;
