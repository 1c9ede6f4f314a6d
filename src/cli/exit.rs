//! How a command ends.

use std::fmt::Display;

use super::output::{logging, report};

/// The exit codes, from the mildest to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Success = 0,
    /// Something has failed at run time, or in a check of the servers.
    Failure = 1,
    /// The file or the command line is wrong.
    Invalid = 2,
}

pub fn succeed(output: &str) -> Exit {
    report::print(output);
    Exit::Success
}

pub fn fail(error: impl Display) -> Exit {
    logging::print_error(&format!("error: {error}"));
    Exit::Failure
}

pub fn invalid(error: impl Display) -> Exit {
    fail(error);
    Exit::Invalid
}

/// Runs a command's asynchronous part. Tasks that are left over do not delay the exit.
pub fn block_on(work: impl Future<Output = Exit>) -> Exit {
    // The source, each sink and the commit all compute for milliseconds at a time, and none should wait for a thread.
    match tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build() {
        Ok(runtime) => {
            let exit = runtime.block_on(work);
            runtime.shutdown_background();
            exit
        }
        Err(cause) => fail(format!("cannot start threads: {cause}")),
    }
}
