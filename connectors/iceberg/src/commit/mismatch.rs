//! Why a table is not as a checkpoint expects.

use pipeline_api::{Code, Error, TableId};

pub enum Mismatch {
    /// Someone has changed the table on purpose, so only they can say what is to happen.
    Changed(String),
    /// Someone has rolled the table back. A rewind repairs that too.
    RolledBack,
    /// The table's rows are wrong through an accident, and a re-snapshot puts that right.
    Damaged(String),
    /// The catalog will not drop the table and keep its files.
    Undroppable(String),
}

impl Mismatch {
    /// For a table with the property [`crate::table::properties::STALE`].
    pub fn stale() -> Self {
        let cause = "another engine has rewritten it, so rows that are gone cannot be told from the others";
        Self::Damaged(cause.to_owned())
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Changed(cause) | Self::Damaged(cause) | Self::Undroppable(cause) => cause,
            Self::RolledBack => "it has been rolled back, and lacks changes that were delivered",
        }
    }

    pub fn code(&self) -> Code {
        match self {
            Self::Changed(_) => Code::DestinationChanged,
            Self::RolledBack => Code::DestinationRolledBack,
            Self::Damaged(_) => Code::DestinationDamaged,
            Self::Undroppable(_) => Code::ServerRefused,
        }
    }

    /// The error with which a run refuses the table. It says what the user can do.
    pub fn refusal(&self, id: &TableId) -> Error {
        let advice = match self {
            Self::Changed(_) | Self::RolledBack => {
                format!("Restore it and the state to one moment, or let `pipeline resnapshot FILE {id}` fill it again")
            }
            Self::Damaged(_) => format!(
                "`pipeline resnapshot FILE {id}` fills it again with the source's rows. Rows that only this table has \
                 kept, such as soft deletes, may go with that, so tag its current snapshot first if you need them"
            ),
            Self::Undroppable(_) => {
                "The pipeline never lets a catalog purge files. Drop the table yourself, or leave it, and run again"
                    .to_owned()
            }
        };
        Error::new(self.code(), format!("{}. {advice}", self.cause())).of_table(id)
    }
}
