pub mod bytes;
pub mod charset;
pub mod decimal;
pub mod declared;
pub mod decode;
pub mod json;
pub mod logical;
pub mod result;
