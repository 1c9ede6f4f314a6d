//! How a command ends.

use std::fmt::Display;

use pipeline_api::{Code, Error};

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

pub fn fail(error: &Error) -> Exit {
    logging::print_error(&format!("error: {}", error.report()));
    Exit::Failure
}

/// Ends a command that has done its check, and whose answer is no.
pub fn fail_check(message: impl Into<String>) -> Exit {
    fail(&Error::new(Code::CheckFailed, message))
}

/// Ends a command whose arguments are wrong.
pub fn invalid(message: impl Display) -> Exit {
    fail(&Error::new(Code::InvalidRequest, message.to_string()));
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
        Err(cause) => fail(&Error::new(Code::Io, format!("cannot start threads: {cause}"))),
    }
}
