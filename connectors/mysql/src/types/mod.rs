pub mod bytes;
pub mod cell;
pub mod charset;
pub mod json;
pub mod logical;
