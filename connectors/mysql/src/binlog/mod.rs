pub mod changes;
pub mod events;
pub mod replica;
pub mod stream;
pub mod table_map;
