//! Asks the server where its binlog ends, and which files it has.

use pipeline_api::{Code, Error, Result};

use super::session::Session;
use super::statement::Statement;
use crate::position::ordinal;

/// What the server says of its binlog's end.
pub struct Head {
    pub file: String,
    pub offset: u64,
    /// The databases that `binlog-do-db` names, with commas between them.
    pub only_databases: String,
    /// The databases that `binlog-ignore-db` names, with commas between them.
    pub ignored_databases: String,
    /// The executed GTID set. MariaDB leaves it empty.
    pub gtids: String,
}

impl Head {
    pub fn ordinal(&self) -> u64 {
        ordinal(&self.file, self.offset)
    }
}

/// A binlog file that the server still has.
pub struct ListedFile {
    pub name: String,
    pub bytes: u64,
}

impl Session {
    /// The end of the binlog, which lies after every commit that is visible now.
    pub async fn head(&mut self) -> Result<Head> {
        let query = if self.is_mysql_since(8, 2, 0) { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let row = self.texts(Statement::frequent(query)).await?.pop().unwrap_or_default();
        let column = |index: usize| row.get(index).cloned().unwrap_or_default();

        let Ok(offset) = column(1).parse() else {
            return Err(Error::new(Code::ServerSetting, format!("{} writes no binlog", self.login)));
        };
        Ok(Head { file: column(0), offset, only_databases: column(2), ignored_databases: column(3), gtids: column(4) })
    }

    /// The binlog's files, from the oldest on.
    pub async fn binlog_files(&mut self) -> Result<Vec<ListedFile>> {
        let rows = self.texts("SHOW BINARY LOGS").await?;
        let parse =
            |row: &Vec<String>| Some(ListedFile { name: row.first()?.clone(), bytes: row.get(1)?.parse().ok()? });
        Ok(rows.iter().filter_map(parse).collect())
    }

    /// The size of a binlog file, or `None` if the server does not have it.
    pub async fn binlog_file_size(&mut self, name: &str) -> Result<Option<u64>> {
        let files = self.binlog_files().await?;
        Ok(files.iter().find(|file| file.name == name).map(|file| file.bytes))
    }
}
