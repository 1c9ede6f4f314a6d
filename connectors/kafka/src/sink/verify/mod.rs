//! Lets `verify` compare a topic with its table. Values are compared as JSON.
//!
//! `compare` renders the source's rows and reads the topic back. `rows` turns each record into rows, once `parse` has
//! taken it apart.

mod compare;
pub mod parse;
mod rows;
