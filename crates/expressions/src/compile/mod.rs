//! Compiles a syntax tree into an expression that can be evaluated.
//!
//! `scope` holds the names that an expression may use, `bind` walks the tree, and `literal` gives constants their types.

mod bind;
mod calls;
mod literal;
mod scope;

pub use scope::Scope;
