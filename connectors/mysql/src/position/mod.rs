//! Positions in the binlog.
//!
//! - `offset` is the position that a checkpoint stores, and the ordinals by which positions are compared.
//! - `gtid` names transactions in a way that is valid on every server that has them.

mod gtid;
mod offset;

pub use gtid::{Gtid, GtidSet};
pub use offset::{FIRST_OFFSET, PartialTransaction, Position, advance, describe, ordinal};
