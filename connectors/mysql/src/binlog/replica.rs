//! A replica writes what it applies to its own binlog only if it is told to.

use pipeline_api::{Problem, Result};

use crate::client::session::{self as connect, Session};

/// Its code for a missing privilege.
const DENIED: u16 = 1227;

/// An error if the server takes changes from another, and leaves them out of its binlog.
pub async fn find_unlogged_replication(session: &mut Session) -> Result<Option<Problem>> {
    let query = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_replica_updates', 'log_slave_updates', 'wsrep_on')";
    let variables: Vec<(String, String)> = session.rows(query).await?;
    let has = |prefix: &str, value: &str| variables.iter().any(|found| found.0.starts_with(prefix) && found.1 == value);
    if !has("log_", "OFF") || !(has("wsrep_on", "ON") || is_replica(session).await?) {
        return Ok(None);
    }
    let setting = if session.is_mariadb { "log_slave_updates" } else { "log_replica_updates" };
    let message = format!("{} is a replica, and {setting} is OFF, so its binlog lacks what it applies", session.login);
    Ok(Some(Problem::error(message).fix(format!(
        "capture from its primary; or put `{setting} = ON` in its option file and restart it. If the pipeline has \
         run on this replica, then `pipeline resnapshot FILE --skip-log`. If it has been promoted, RESET {} ALL makes it \
         forget its former primary",
        if session.is_mariadb { "SLAVE" } else { "REPLICA" }
    ))))
}

async fn is_replica(session: &mut Session) -> Result<bool> {
    let statement = match session.is_mariadb {
        true => "SHOW ALL SLAVES STATUS",
        false if session.conn.server_version() >= (8, 0, 22) => "SHOW REPLICA STATUS",
        false => "SHOW SLAVE STATUS",
    };
    match session.query(statement).await {
        Ok(channels) => Ok(!channels.is_empty()),
        // On MariaDB that takes a privilege of its own. A replica that is stopped still shows what it has applied.
        Err(denied) if session.is_mariadb && connect::code(&denied) == Some(DENIED) => {
            let running = session.texts("SHOW GLOBAL STATUS LIKE 'Slaves_running'").await?.concat();
            let applied: String = session.value("SELECT @@global.gtid_slave_pos").await?;
            let is_read_only: bool = session.value("SELECT @@global.read_only NOT IN ('0', 'OFF')").await?;
            Ok(running.get(1).is_some_and(|count| count != "0") || (is_read_only && !applied.is_empty()))
        }
        Err(error) => Err(connect::failed(&session.login, error)),
    }
}
