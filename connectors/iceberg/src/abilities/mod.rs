pub mod rewind;
pub mod verify;
