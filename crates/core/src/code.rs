//! The kinds of error. Scripts and the manual refer to them by name, so a name never changes.

use std::fmt;

use serde::{Serialize, Serializer};

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// What kind of failure an [`crate::Error`] is. Code branches on this, and never on a message.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Code {
            $($(#[$doc])* $variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    /// A server cannot be reached, has dropped the connection, or has not answered in time.
    Unreachable = "unreachable",
    /// A server is up but cannot serve the request now: it is starting, overloaded, or waiting for a lock.
    Busy = "busy",
    /// Someone else changed a thing between our read of it and our write, so it must be read again.
    Conflict = "conflict",
    /// A commit got no clear answer. Recovery finds out whether it happened.
    OutcomeUnknown = "outcome-unknown",

    /// A server has refused the user name, password or token.
    LoginRefused = "login-refused",
    /// A TLS handshake has failed, or a certificate or key cannot be used.
    Tls = "tls",
    /// The user lacks a right.
    PermissionDenied = "permission-denied",
    /// A server's version or one of its settings rules out the work.
    ServerSetting = "server-setting",
    /// A server has refused a request for a reason that has no code of its own.
    ServerRefused = "server-refused",
    /// A server's reply or log breaks its protocol.
    BadReply = "bad-reply",

    /// The source no longer has the log from the stored position on.
    LogLost = "log-lost",
    /// The source is not the one that the state was read from: it was restored, made again or swapped for another.
    SourceReplaced = "source-replaced",
    /// The log holds a change in a form that cannot be captured.
    UnsupportedChange = "unsupported-change",
    /// A table, topic or file that the pipeline needs does not exist.
    NotFound = "not-found",
    /// A table cannot be captured or written as it is defined.
    UnsupportedTable = "unsupported-table",
    /// A table has changed in a way that the file or a sink does not allow.
    SchemaChange = "schema-change",
    /// A row holds a value that cannot be read, computed or written.
    BadValue = "bad-value",
    /// A row, record or reply is past a stated limit of size.
    TooLarge = "too-large",

    /// A sink's table or topic belongs to another pipeline, state or sink.
    DestinationTaken = "destination-taken",
    /// A sink's table stands before the state, because someone has rolled it back.
    DestinationRolledBack = "destination-rolled-back",
    /// Someone else has dropped, replaced or rewritten a sink's table or topic.
    DestinationChanged = "destination-changed",
    /// A file or record that a sink holds cannot be read.
    DestinationDamaged = "destination-damaged",

    /// Another instance of the pipeline is running.
    AlreadyRunning = "already-running",
    /// Another instance has taken over from this one.
    Fenced = "fenced",
    /// A checkpoint, savepoint or other stored file is damaged or incomplete.
    StateDamaged = "state-damaged",
    /// A later release wrote the stored state or a marker.
    StateTooNew = "state-too-new",
    /// The stored state does not belong with this file, or with what the sinks hold.
    StateMismatch = "state-mismatch",
    /// The file has been edited in a way that the delivered rows do not fit.
    FileEdited = "file-edited",

    /// The pipeline file, or a file that it names, is wrong.
    InvalidFile = "invalid-file",
    /// A command was asked for something that cannot be done as things stand.
    InvalidRequest = "invalid-request",
    /// A command has checked what it was asked to, such as the lag, and the answer is no.
    CheckFailed = "check-failed",
    /// A connector lacks the ability that a command needs.
    Unsupported = "unsupported",
    /// A local file, folder or port cannot be used.
    Io = "io",
    /// The pipeline has broken one of its own rules. This is a bug.
    Internal = "internal",
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
