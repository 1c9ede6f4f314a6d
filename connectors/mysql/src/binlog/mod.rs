pub mod events;
pub mod replica;
pub mod rows;
pub mod stream;
pub mod table_map;
