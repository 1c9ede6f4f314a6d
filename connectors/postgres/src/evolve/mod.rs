mod attnums;
mod from_catalog;
pub mod unlogged;

pub use from_catalog::*;
