//! Tells how much binlog the server keeps, and how much of it the pipeline has yet to read.

use pipeline_api::{LogStatus, Result};

use crate::client::{ListedFile, Session};
use crate::config::MysqlConfig;
use crate::position::Position;

/// `position` is that of a checkpoint, or null if there is none.
pub async fn log_status(config: &MysqlConfig, position: &serde_json::Value) -> Result<LogStatus> {
    let mut session = Session::connect(&config.login).await?;
    let files = session.binlog_files().await?;
    session.close().await;

    let mut status = LogStatus::default();
    status.retained.insert("binlog".to_owned(), total_bytes(&files));

    // A position that is only a GTID set has no file to measure from.
    let position: Option<Position> = serde_json::from_value(position.clone())?;
    let Some(position) = position.filter(|position| !position.file.is_empty()) else { return Ok(status) };
    match files.iter().position(|file| file.name == position.file) {
        Some(index) => status.lag_bytes = Some(total_bytes(&files[index..]).saturating_sub(position.offset)),
        None => status.warnings.push(format!("the server no longer has binlog file {}", position.file)),
    }
    Ok(status)
}

fn total_bytes(files: &[ListedFile]) -> u64 {
    files.iter().map(|file| file.bytes).sum()
}
