//! One file for each command. Each has the command's `Arguments`, whose doc comments are its help, and its `execute`.

mod dry_run;
pub mod export;
pub mod init;
mod init_mongodb;
mod init_topic;
pub mod peek;
pub mod resnapshot;
pub mod run;
pub mod savepoint;
pub mod schema;
pub mod status;
pub mod teardown;
pub mod test;
pub mod validate;
pub mod verify;
