pub mod avro_names;
pub mod table_storage;

pub use table_storage::*;
