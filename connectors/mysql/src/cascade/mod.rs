//! Works out the rows that a foreign key's `CASCADE` or `SET NULL` changes, which InnoDB leaves out of the binlog.
//!
//! A *child* is a table with such a key that is captured, or through which a cascade can reach one that is. Each has an
//! *index*, which is a copy of its rows that can be searched by each key. A change of a parent row is a *trigger*.
//!
//! - `graph` finds the children in the catalog.
//! - `index` is one child's index, and `collation` tells it which texts are equal.
//! - `build` fills an index from a read of the table.
//! - `tracker` has [`Cascades`], which knows which indexes can be trusted, and states the invariant.
//! - `apply` takes logged rows, and follows their triggers.

mod apply;
mod build;
mod collation;
mod graph;
mod index;
mod tracker;

pub use apply::Followed;
pub use graph::{Graph, is_logged_by_server};
pub use index::Workspace;
pub use tracker::{Cascades, SavedCascades};
