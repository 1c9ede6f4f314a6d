//! Tells which service runs the server, since each has its own way to change a setting.

use crate::client::{Product, Variables};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hosting {
    /// The server is its user's own, or is on a service that is not known here.
    Other(Product),
    Rds,
    Aurora,
    CloudSql,
}

impl Hosting {
    /// It goes by variables, which any account may read.
    pub fn of(variables: &Variables, product: Product) -> Self {
        let folder = variables.get("basedir");
        if !variables.get("aurora_version").is_empty() || folder.contains("mysql_aurora") {
            Self::Aurora
        } else if folder.contains("/rdsdbbin/") {
            Self::Rds
        } else if variables.get("version").contains("-google") {
            Self::CloudSql
        } else {
            Self::Other(product)
        }
    }

    /// The fix that changes a setting. A service refuses SET PERSIST, so there it is a comment, which a script can hold.
    pub fn set(self, name: &str, value: &str) -> String {
        let literal = if value.parse::<u64>().is_ok() { value.to_owned() } else { format!("'{value}'") };
        match self {
            Self::Other(Product::Mysql) => format!("SET PERSIST {name} = {literal};"),
            Self::Other(Product::Mariadb) => {
                format!("SET GLOBAL {name} = {literal}; -- and in the server's option file")
            }
            Self::Rds => format!("-- set {name} to {value} in the parameter group"),
            Self::Aurora => {
                format!("-- set {name} to {value} in the DB cluster parameter group, then reboot the writer")
            }
            Self::CloudSql => format!("-- set the database flag {name} to {}", value.to_lowercase()),
        }
    }

    /// The fix for a server that writes no binlog.
    pub fn write_binlog(self) -> &'static str {
        match self {
            Self::Other(_) => "put `log_bin` in its option file, and restart it",
            Self::Rds => "turn on automated backups, with a retention period of a day or more",
            Self::Aurora => {
                "connect to the writer; set binlog_format to ROW in the DB cluster parameter group, then reboot the writer"
            }
            Self::CloudSql => "turn on point-in-time recovery",
        }
    }
}
