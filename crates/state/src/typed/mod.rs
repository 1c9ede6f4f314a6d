//! Typed keys and values over the bytes of a store.
//!
//! `key` and `value` have the two traits that say how a type is stored, each with the types that most operators need.
//! `map` has [`StateMap`], which an operator declares as a constant for each kind of thing that it stores.

mod key;
mod map;
mod value;

pub use key::{FixedKey, KeyPrefix, StateKey, TimedId};
pub use map::{Entry, GroupKey, PageEntry, StateMap};
pub use value::{Counted, CountedRef, Marker, StateValue};
