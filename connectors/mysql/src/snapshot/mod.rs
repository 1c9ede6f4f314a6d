pub mod literal;
pub mod lock_guard;
pub mod pool;
pub mod reader;
pub mod sample;
pub mod visibility;
