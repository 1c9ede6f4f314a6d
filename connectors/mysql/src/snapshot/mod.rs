pub mod literal;
pub mod locks;
pub mod pool;
pub mod reads;
pub mod sample;
pub mod visibility;
