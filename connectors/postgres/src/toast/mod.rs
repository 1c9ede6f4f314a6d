mod lookahead;
mod resolver;

pub use lookahead::*;
pub use resolver::*;
