//! Time zones (`zone`), the clock that NOW() reads (`clock`), times as a wall clock shows them (`local`), and date
//! patterns (`pattern`).
//!
//! An *instant* is a count of microseconds since 1970 in UTC. A *local time* is what a wall clock shows, as a count of
//! microseconds since it showed the start of 1970.

mod clock;
pub mod local;
pub mod pattern;
mod zone;

pub use clock::Clock;
pub use zone::Zone;
