//! Reads the blocks of a pipeline file as typed options, and collects what is wrong with them as [`Problem`]s.

mod login;
mod node;
mod options;
mod problem;
mod selector;
mod warning;

pub use login::{Login, SslMode};
pub use node::{Entry, Node, Value};
pub use options::{Key, KeyKind, Options, Secret, Written, parse_duration};
pub use problem::{Place, Problem, Severity, closest, did_you_mean};
pub use selector::{Pattern, Selector};
pub use warning::Warning;
