//! Typed expressions and their evaluation.
//!
//! A `term` is a DataFusion expression with its type. `kernel` makes a term of a Rust function, and `cast` and
//! `operators` make the terms of SQL's own forms, with `numbers` for those that no one type holds. `compiled`
//! evaluates a finished expression, and `failure` tells why a row failed.

pub mod cast;
pub mod compiled;
pub mod failure;
pub mod kernel;
pub mod numbers;
pub mod operators;
pub mod term;
