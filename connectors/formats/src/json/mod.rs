mod object;
mod record;

pub use object::{ObjectWriter, integer, string};
pub use record::{RecordEncoder, ValueFormat};
