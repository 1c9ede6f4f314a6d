pub mod discover;
pub mod table;
