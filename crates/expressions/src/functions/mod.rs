//! The SQL functions.
//!
//! `registry` lists them all by name. Each is a Rust function that takes a `context` and the terms of its arguments,
//! checks them with the help of `arguments`, and returns the term of the call. The other files hold them by subject.

pub mod access;
mod arguments;
mod collections;
mod constructors;
pub mod context;
mod encoding;
pub mod extract;
mod hash;
pub mod interval;
mod json;
pub mod number;
mod padding;
pub mod registry;
mod search;
pub mod text;
mod time;
