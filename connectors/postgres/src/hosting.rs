//! Tells which service runs the server, since each has its own way to change a setting or to allow replication.

use pipeline_api::Result;

use crate::client::{Session, sql};

/// Each service creates a role of its own. Aurora has those of RDS, and a function besides.
const SERVICE: &str = "
    SELECT CASE WHEN to_regrole('cloudsqlsuperuser') IS NOT NULL THEN 'cloud-sql'
                WHEN to_regrole('rds_replication') IS NULL THEN ''
                WHEN EXISTS (SELECT FROM pg_proc WHERE proname = 'aurora_version') THEN 'aurora'
                ELSE 'rds' END";

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Hosting {
    /// The server is its user's own, or is on a service that is not known here.
    #[default]
    Other,
    Rds,
    Aurora,
    CloudSql,
}

/// What a changed setting waits for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AppliesAt {
    Reload,
    Restart,
}

impl Hosting {
    pub async fn find(session: &Session) -> Result<Self> {
        let service: String = session.value(SERVICE, &[]).await?;
        Ok(match service.as_str() {
            "rds" => Self::Rds,
            "aurora" => Self::Aurora,
            "cloud-sql" => Self::CloudSql,
            _ => Self::Other,
        })
    }

    /// The fix that changes a setting. A service refuses ALTER SYSTEM, so there it is a comment, which a script can hold.
    pub fn set(self, name: &str, value: &str, applies_at: AppliesAt) -> String {
        let (statement, restart) = match self {
            Self::Other if applies_at == AppliesAt::Reload => {
                return format!("ALTER SYSTEM SET {name} = {value}; SELECT pg_reload_conf();");
            }
            Self::Other => (format!("ALTER SYSTEM SET {name} = {value};"), " -- then restart the server"),
            Self::Rds => (format!("-- set {name} to {value} in the parameter group"), ", then reboot the instance"),
            Self::Aurora => {
                (format!("-- set {name} to {value} in the DB cluster parameter group"), ", then reboot the writer")
            }
            Self::CloudSql => (format!("-- set the database flag {name} to {value}"), ", which restarts the instance"),
        };
        if applies_at == AppliesAt::Restart { statement + restart } else { statement }
    }

    /// The fix that makes `wal_level` logical, which a service does not let its users set.
    pub fn log_rows(self) -> String {
        match self {
            Self::Other => self.set("wal_level", "logical", AppliesAt::Restart),
            Self::Rds | Self::Aurora => self.set("rds.logical_replication", "1", AppliesAt::Restart),
            Self::CloudSql => self.set("cloudsql.logical_decoding", "on", AppliesAt::Restart),
        }
    }

    /// The fix that lets a role replicate.
    pub fn allow_replication(self, role: &str) -> String {
        let role = sql::identifier(role);
        match self {
            Self::Other => format!("ALTER ROLE {role} REPLICATION;"),
            Self::Rds | Self::Aurora => format!("GRANT rds_replication TO {role};"),
            Self::CloudSql => format!("ALTER ROLE {role} REPLICATION; -- as a member of cloudsqlsuperuser"),
        }
    }
}
