//! The sink's session, and what every step of a transaction works with.

use pipeline_api::{Code, Error, Marker, Rejections, Result};

use super::table::Table;
use crate::config::SqlSinkConfig;
use crate::dialect::{Connection, Dialect, Failure, Outcome};
use crate::inspect::has_rows;
use crate::records::WriterRecord;

pub struct Session {
    connection: Box<dyn Connection>,
    own: WriterRecord,
    is_in_transaction: bool,
    /// The stages to drop once the open transaction is committed.
    spent_stages: Vec<String>,
}

impl Session {
    pub fn new(connection: Box<dyn Connection>, own: WriterRecord) -> Self {
        Self { connection, own, is_in_transaction: false, spent_stages: Vec::new() }
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.is_in_transaction = false;
        self.connection.execute("COMMIT").await?;
        Ok(())
    }

    pub async fn drop_spent_stages(&mut self) -> Result<()> {
        for stage in std::mem::take(&mut self.spent_stages) {
            self.connection.execute(&format!("DROP TABLE IF EXISTS {stage}")).await?;
        }
        Ok(())
    }

    pub async fn close(self) {
        self.connection.close().await;
    }
}

/// An open transaction. The other files of this module add its steps.
pub struct Work<'a> {
    pub config: &'a SqlSinkConfig,
    pub dialect: &'a dyn Dialect,
    pub connection: &'a mut dyn Connection,
    pub rejections: &'a mut Rejections,
    pub spent_stages: &'a mut Vec<String>,
    own: &'a WriterRecord,
}

/// Why the server has refused an attempt.
#[derive(Debug)]
pub enum Refusal {
    Conflict(String),
    BadRow(String),
}

impl Refusal {
    pub fn into_cause(self) -> String {
        match self {
            Self::Conflict(cause) | Self::BadRow(cause) => cause,
        }
    }
}

impl<'a> Work<'a> {
    /// Goes on with the session's transaction, or begins one.
    pub async fn begin(
        config: &'a SqlSinkConfig,
        session: &'a mut Session,
        rejections: &'a mut Rejections,
    ) -> Result<Self> {
        if !std::mem::replace(&mut session.is_in_transaction, true) {
            session.connection.begin().await?;
        }
        let Session { connection, own, spent_stages, .. } = session;
        Ok(Self { config, dialect: &*config.dialect, connection: &mut **connection, rejections, spent_stages, own })
    }

    pub async fn pass_fence(&mut self, marker: Option<&Marker>) -> Result<()> {
        self.config.records().pass_fence(self.connection, self.own, marker).await
    }

    /// Commits without a marker, and begins the next transaction.
    pub async fn commit(&mut self) -> Result<()> {
        self.pass_fence(None).await?;
        self.connection.execute("COMMIT").await?;
        self.connection.begin().await
    }

    /// Runs a statement about a table.
    pub async fn run(&mut self, table: &Table, sql: &str) -> Outcome<u64> {
        let outcome = self.connection.execute(sql).await;
        self.of_table(table, outcome)
    }

    pub fn of_table<T>(&self, table: &Table, outcome: Outcome<T>) -> Outcome<T> {
        outcome.map_err(|failure| match failure {
            Failure::Other(error) => self.config.within(error, table.id(), &table.name).into(),
            refusal => refusal,
        })
    }

    /// What follows is undone unless [`Self::end_attempt`] gets a success.
    pub async fn begin_attempt(&mut self) -> Result<()> {
        self.connection.execute("SAVEPOINT attempt").await?;
        Ok(())
    }

    pub async fn end_attempt<T>(&mut self, outcome: Outcome<T>) -> Result<Result<T, Refusal>> {
        let outcome = match outcome {
            Ok(value) => Ok(value),
            Err(Failure::Conflict(cause)) => Err(Refusal::Conflict(cause)),
            Err(Failure::BadRow(cause)) => Err(Refusal::BadRow(cause)),
            Err(Failure::Other(error)) => return Err(error),
        };
        if let Err(refusal) = &outcome {
            tracing::trace!("an attempt has been refused: {refusal:?}");
            self.connection.execute("ROLLBACK TO SAVEPOINT attempt").await?;
        }
        self.connection.execute("RELEASE SAVEPOINT attempt").await?;
        Ok(outcome)
    }

    /// Fails, so that the next connection looks at them again, if someone has altered any of these targets. What the
    /// transaction has done to them went by their former types and keys.
    pub async fn check_unaltered(&mut self, tables: &[&Table]) -> Result<()> {
        if tables.is_empty() {
            return Ok(());
        }
        let now = self.connection.describe(&Vec::from_iter(tables.iter().map(|table| table.name.clone()))).await?;
        match tables.iter().find(|table| now.get(&table.name) != Some(&table.target)) {
            Some(table) => Err(altered(table)),
            None => Ok(()),
        }
    }

    /// Does what must go with the changes of these tables in their transaction.
    pub async fn conclude(&mut self, indexes: &[usize], tables: &mut [Table]) -> Result<()> {
        self.check_unaltered(&Vec::from_iter(
            indexes.iter().map(|&index| &tables[index]).filter(|table| table.is_written),
        ))
        .await?;
        for &index in indexes {
            let table = &mut tables[index];
            self.conclude_table(table).await.map_err(|error| self.config.within(error, table.id(), &table.name))?;
        }
        Ok(())
    }

    async fn conclude_table(&mut self, table: &mut Table) -> Result<()> {
        for sequence in &mut table.sequences {
            if let Some(greatest) = sequence.greatest.take() {
                self.connection.raise_sequence(&sequence.name, greatest).await?;
            }
        }
        if std::mem::take(&mut table.is_written) {
            table.record.has_rows = has_rows(self.connection, &table.target).await?;
        }
        self.store_record(table).await
    }

    pub async fn store_record(&mut self, table: &mut Table) -> Result<()> {
        if let Some(pending) = &mut table.record.pending {
            pending.last_seq = table.last_seq;
        }
        if table.stored.as_ref() != Some(&table.record) {
            self.config.records().store(self.connection, &table.record).await?;
            table.stored = Some(table.record.clone());
        }
        Ok(())
    }
}

pub fn altered(table: &Table) -> Error {
    Error::new(Code::Conflict, format!("someone has altered the sink's table {}", table.name))
}
