//! The functions that a pipeline file defines.
//!
//! `definition` reads a `function` block, and `wasm` runs a WebAssembly module on columns in the form that `columns` gives.

mod columns;
mod definition;
mod wasm;

pub use definition::{Body, Functions, UserFunction};
