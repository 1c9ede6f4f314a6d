//! Transforms: a projection, a filter and keys, applied to the changes of a table.
//!
//! `rule` is the block as it is read. `compile` makes a `compiled` [`Transform`] of it for one table's `input`, with the
//! help of `projection`. `apply` runs that on a batch, whose rows `evaluate` has computed. `metadata` has the columns
//! that expressions may read beside the table's own. A `branch` is a transform with a name, whose rows may be `unnested`.
//! `element_keys` checks the keys of those.

mod apply;
mod branch;
mod compile;
mod compiled;
mod element_keys;
mod evaluate;
mod input;
mod metadata;
mod projection;
mod rule;
mod unnested;

pub use apply::Transformed;
pub use branch::{BranchInput, BranchRule, Piece};
pub use compiled::Transform;
pub use input::{ColumnMemory, QualifiedName, TransformInput};
pub use metadata::is_metadata;
pub use rule::{Rule, TransformBlock, TransformRule, canonical_expressions, canonical_items};
