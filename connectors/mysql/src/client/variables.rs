//! The server's global settings that bear on its binlog, or that tell which service runs it.

use std::collections::HashMap;

use pipeline_api::Result;

use super::session::Session;

const QUERY: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name REGEXP \
    '^(aurora_version$|basedir$|binlog_|log_bin|gtid_mode|innodb_native_f|lower_case|version$)'";

pub struct Variables(HashMap<String, String>);

impl Variables {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let rows: Vec<(String, Option<String>)> = session.rows(QUERY).await?;
        Ok(Self(rows.into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect()))
    }

    /// A variable's value. It is empty if the server lacks the variable.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// Whether transactions have GTIDs. MariaDB has no `gtid_mode`, and always has them.
    pub fn has_gtids(&self) -> bool {
        matches!(self.get("gtid_mode"), "ON" | "")
    }

    /// The numbers with which the version begins, such as 8, 4 and 2.
    pub fn version(&self) -> Vec<u32> {
        self.get("version").split(['.', '-']).map_while(|part| part.parse().ok()).collect()
    }
}
