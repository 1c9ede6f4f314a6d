//! Finds a replica whose binlog lacks changes. A replica logs what it applies only if it is told to.

use std::collections::HashMap;

use pipeline_api::{Code, Problem, Result};

use crate::client::Session;
use crate::client::errors::{self, PRIVILEGE_DENIED};

/// An error if the server takes changes from another, and leaves them out of its binlog.
pub async fn find_unlogged_replication(session: &mut Session) -> Result<Option<Problem>> {
    let query = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_replica_updates', 'log_slave_updates', 'wsrep_on')";
    let variables: HashMap<String, String> = session.rows::<(String, String)>(query).await?.into_iter().collect();
    let is_set_to = |name: &str, value: &str| variables.get(name).is_some_and(|found| found == value);

    if !is_set_to("log_replica_updates", "OFF") && !is_set_to("log_slave_updates", "OFF") {
        return Ok(None);
    }
    let is_galera_node = is_set_to("wsrep_on", "ON");
    if !is_galera_node && !is_replica(session).await? {
        return Ok(None);
    }

    let setting = if session.is_mariadb() { "log_slave_updates" } else { "log_replica_updates" };
    let keyword = if session.is_mariadb() { "SLAVE" } else { "REPLICA" };
    let message = format!("{} is a replica, and {setting} is OFF, so its binlog lacks what it applies", session.login);
    let fix = format!(
        "capture from its primary; or put `{setting} = ON` in its option file and restart it. If the pipeline has \
         run on this replica, then `pipeline resnapshot FILE --skip-log`. If it has been promoted, RESET {keyword} ALL \
         makes it forget its former primary"
    );
    Ok(Some(Problem::error(message).fix(fix).with_code(Code::ServerSetting)))
}

async fn is_replica(session: &mut Session) -> Result<bool> {
    let statement = if session.is_mariadb() {
        "SHOW ALL SLAVES STATUS"
    } else if session.is_mysql_since(8, 0, 22) {
        "SHOW REPLICA STATUS"
    } else {
        "SHOW SLAVE STATUS"
    };
    match session.query(statement).await {
        Ok(channels) => Ok(!channels.is_empty()),
        // On MariaDB that statement takes a privilege of its own.
        Err(error) if session.is_mariadb() && errors::is_any(&error, &[PRIVILEGE_DENIED]) => {
            looks_like_mariadb_replica(session).await
        }
        Err(error) => Err(session.error(error)),
    }
}

/// Goes by what any user may see. A replica that is stopped still shows what it has applied.
async fn looks_like_mariadb_replica(session: &mut Session) -> Result<bool> {
    let name_and_count = session.texts("SHOW GLOBAL STATUS LIKE 'Slaves_running'").await?.concat();
    let is_running = name_and_count.get(1).is_some_and(|count| count != "0");
    let applied: String = session.value("SELECT @@global.gtid_slave_pos").await?;
    let is_read_only: bool = session.value("SELECT @@global.read_only NOT IN ('0', 'OFF')").await?;
    Ok(is_running || (is_read_only && !applied.is_empty()))
}
