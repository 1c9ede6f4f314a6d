//! Reads the blocks of a pipeline file as typed options, and collects what is wrong with them as [`Problem`]s.

mod column_type;
mod duration;
mod key;
mod login;
mod node;
mod options;
mod problem;
mod secret;
mod selector;
mod suggest;
mod warning;

pub use column_type::{TypeError, parse_type};
pub use duration::parse_duration;
pub use key::{Key, KeyHelp, KeyKind};
pub use login::{Login, SslMode, TokenSource};
pub use node::{Entry, Node, Value};
pub use options::{Options, Written};
pub use problem::{Place, Problem, Severity};
pub use secret::Secret;
pub use selector::{FirstParts, Pattern, Selector};
pub use suggest::{closest, did_you_mean};
pub use warning::Warning;
