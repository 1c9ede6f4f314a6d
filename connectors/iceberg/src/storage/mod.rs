pub mod table_storage;

pub use table_storage::*;
