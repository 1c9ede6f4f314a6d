pub mod bytes;
pub mod cell;
pub mod charset;
pub mod decimal;
pub mod declared;
pub mod json;
pub mod logical;
pub mod outcome;
