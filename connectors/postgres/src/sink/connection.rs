//! The sink's session on the server.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use pipeline_api::{Code, Error, NativeType, Problem, Result, Visitor};
use pipeline_sql::{
    Alteration, Connection, Failure, KeyShare, NewColumn, NewTable, Outcome, Right, Row, SqlType, StageLife, TableName,
    Target, Values,
};
use serde::Deserialize;
use tokio_postgres::SimpleQueryMessage;

use super::types::TypeCache;
use super::{catalog, ddl, rights};
use crate::client::sql::{identifier, list};
use crate::client::{Server, Session, Statement, sqlstate};
use crate::types::Native;

/// These undo the settings with which a source spares its server. The targets' triggers and defaults may need the user's
/// own `search_path`, and a commit must outlast a failover wherever the server's own commits do.
const SETTINGS: &str = "RESET search_path; SET synchronous_commit = on; SET lock_timeout = '10s'; SET work_mem = '32MB'; \
    SET temp_buffers = '32MB'; SET client_min_messages = error; \
    SELECT set_config('transaction_timeout', '0', false) WHERE current_setting('server_version_num')::int >= 170000";

const END_LOCK_HOLDER: &str = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND (classid::int8 << 32 | objid::int8) = $1";
const LOCK_TRIES: u32 = 300;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

/// The server reads this much of a COPY at a time.
const COPY_CHUNK_BYTES: usize = 256 << 10;

pub struct SinkConnection {
    session: Session,
    server: Server,
    types: TypeCache,
    native_types: BTreeMap<NativeType, Option<SqlType>>,
}

impl SinkConnection {
    pub async fn open(server: &Server) -> Result<Self> {
        let session = Session::connect(server).await.map_err(|error| match error.code() {
            Code::NotFound => Error::new(Code::NotFound, format!("{server} has no database {}", server.database))
                .with_fix(format!("correct `database`, or run: CREATE DATABASE {};", identifier(&server.database))),
            _ => error,
        })?;
        // During a failover, the name may lead to a standby for a while.
        if session.is_standby {
            return Err(Error::new(Code::Busy, format!("{server} is a standby, and the sink needs the primary")));
        }
        session.execute(SETTINGS).await?;
        Ok(Self { session, server: server.clone(), types: TypeCache::default(), native_types: BTreeMap::new() })
    }

    fn failure(&self, error: &tokio_postgres::Error) -> Failure {
        let Some(reported) = error.as_db_error() else { return self.session.error(error).into() };
        // The detail is left out, since it quotes columns that are not ours.
        let cause = reported.message().to_owned();
        match reported.code().code() {
            code if sqlstate::is_conflict_of_rows(code) => Failure::Conflict(cause),
            code if sqlstate::is_bad_row(code) => Failure::BadRow(cause),
            sqlstate::READ_ONLY_TRANSACTION => Error::new(Code::Busy, format!("{}: {cause}", self.server)).into(),
            _ => self.session.error(error).into(),
        }
    }

    async fn execute_all(&mut self, statements: &[String]) -> Outcome<()> {
        for statement in statements {
            self.execute(statement).await?;
        }
        Ok(())
    }

    /// Foreign keys are checked when a statement ends, so these become one.
    async fn execute_as_one(&mut self, statements: &[String]) -> Outcome<()> {
        if statements.len() < 2 {
            return self.execute_all(statements).await;
        }
        let parts =
            list(statements.iter().enumerate().map(|(index, statement)| format!("part{index} AS ({statement})")));
        self.execute(&format!("WITH {parts} SELECT")).await.map(drop)
    }

    /// Even `IF NOT EXISTS` needs the right to create schemas.
    async fn create_schema(&mut self, schema: &str) -> Outcome<()> {
        let exists: bool =
            self.session.value("SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", &[&schema]).await?;
        if !exists {
            self.create(&[format!("CREATE SCHEMA {}", identifier(schema))]).await?;
        }
        Ok(())
    }

    /// Another shard may be creating the same thing.
    async fn create(&mut self, statements: &[String]) -> Outcome<()> {
        self.session.send(&statements.join("; ")).await.map(drop).map_err(|error| {
            match error.code().map(|code| code.code()) {
                Some(code) if sqlstate::is_duplicate(code) => {
                    Error::new(Code::Conflict, self.session.error(&error).message()).into()
                }
                _ => self.failure(&error),
            }
        })
    }
}

#[async_trait]
impl Connection for SinkConnection {
    async fn execute(&mut self, sql: &str) -> Outcome<u64> {
        self.session.send(sql).await.map_err(|error| self.failure(&error))
    }

    async fn visit(&mut self, sql: &str, visit: Visitor<'_, Row>) -> Result<()> {
        let mut messages = pin!(self.session.stream(sql).await.map_err(|error| self.session.error(&error))?);
        while let Some(message) = messages.try_next().await.map_err(|error| self.session.error(&error))? {
            if let SimpleQueryMessage::Row(row) = message {
                visit((0..row.len()).map(|index| row.try_get(index).ok().flatten().map(str::to_owned)).collect())?;
            }
        }
        Ok(())
    }

    async fn load(&mut self, table: &str, columns: &[(String, &Values)], lines: Vec<u8>) -> Outcome<()> {
        let sql = format!("COPY {table} ({}) FROM STDIN", list(columns.iter().map(|(name, _)| name)));
        let copy = async {
            let mut sink = pin!(self.session.copy_in(&sql).await?);
            let mut lines = Bytes::from(lines);
            while !lines.is_empty() {
                sink.feed(lines.split_to(lines.len().min(COPY_CHUNK_BYTES))).await?;
            }
            sink.finish().await
        };
        copy.await.map(drop).map_err(|error| match error.as_db_error() {
            // Some types, such as `tsvector`, report a value that they cannot read as a syntax error.
            Some(reported) if reported.code().code() == sqlstate::SYNTAX_ERROR => {
                Failure::BadRow(reported.message().to_owned())
            }
            _ => self.failure(&error),
        })
    }

    async fn begin(&mut self) -> Result<()> {
        self.session.execute(Statement::frequent("BEGIN; SET CONSTRAINTS ALL IMMEDIATE")).await
    }

    async fn defer_constraints(&mut self, is_deferred: bool) -> Outcome<()> {
        self.execute(if is_deferred { "SET CONSTRAINTS ALL DEFERRED" } else { "SET CONSTRAINTS ALL IMMEDIATE" })
            .await
            .map(drop)
    }

    async fn insert_together(&mut self, inserts: &[String], _dangling: &[String]) -> Outcome<()> {
        self.execute_as_one(inserts).await
    }

    async fn delete_together(&mut self, deletes: &[String]) -> Outcome<()> {
        self.execute_as_one(deletes).await
    }

    async fn become_writer(&mut self, _schema: &str, lock: u64) -> Result<()> {
        let lock = (lock >> 1) as i64;
        for _ in 0..LOCK_TRIES {
            if self.session.value("SELECT pg_try_advisory_lock($1)", &[&lock]).await? {
                return Ok(());
            }
            self.session.query(END_LOCK_HOLDER, &[&lock]).await?;
            tokio::time::sleep(LOCK_PAUSE).await;
        }
        Err(Error::new(Code::Busy, format!("an earlier session of this pipeline on {} has not ended yet", self.server)))
    }

    async fn identity(&mut self) -> Result<String> {
        self.session.database_identity().await
    }

    async fn describe(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, Target>> {
        catalog::describe(&self.session, &mut self.types, names).await
    }

    async fn list_tables(&mut self, schema: &str, prefix: &str) -> Result<Vec<String>> {
        let query =
            "SELECT ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = $1 AND starts_with(tablename, $2))";
        self.session.value(query, &[&schema, &prefix]).await
    }

    async fn native_type(&mut self, native: &NativeType, _: KeyShare) -> Result<Option<SqlType>> {
        #[derive(Deserialize)]
        struct Found {
            oid: u32,
            declaration: String,
        }

        let Some(Native { name, typmod }) = Native::read(native) else { return Ok(None) };
        if let Some(known) = self.native_types.get(native) {
            return Ok(known.clone());
        }
        // Naming a type in a schema that we may not use is an error, so the names are compared instead.
        let query = "SELECT t.oid::int8, format_type(t.oid, $2) AS declaration FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace \
            LEFT JOIN pg_type e ON e.typarray = t.oid LEFT JOIN pg_namespace en ON en.oid = e.typnamespace \
            WHERE has_schema_privilege(n.oid, 'USAGE') AND t.typtype <> 'p' AND regexp_replace($1, '\\([^\"]*\\)', '') IN (\
                format('%I.\"%s\"', n.nspname, t.typname), format('%I.%I', n.nspname, t.typname), \
                quote_ident(en.nspname) || '.' || quote_ident(e.typname) || '[]', format_type(t.oid, NULL))";
        let found = match self.session.select::<Found>(query, &[&name, &typmod]).await?.pop() {
            Some(Found { oid, declaration }) => {
                Some(self.types.resolve(&self.session, oid, typmod, declaration).await?.ty)
            }
            None => None,
        };
        self.native_types.insert(native.clone(), found.clone());
        Ok(found)
    }

    async fn check_rights(&mut self, rights: &[Right]) -> Result<Vec<Problem>> {
        rights::check(&self.session, &self.server.to_string(), rights).await
    }

    async fn create_table(&mut self, table: &NewTable) -> Outcome<()> {
        self.create_schema(&table.name.schema).await?;
        self.create(&ddl::create(table)).await
    }

    async fn alter_table(&mut self, name: &TableName, target: &Target, alterations: &[Alteration]) -> Outcome<()> {
        self.execute_all(&ddl::alter(name, target, alterations)).await
    }

    async fn rename_table(&mut self, from: &TableName, to: &TableName) -> Outcome<()> {
        self.create_schema(&to.schema).await?;
        self.execute_all(&ddl::rename(from, to)).await
    }

    async fn create_stage(&mut self, name: &TableName, columns: &[NewColumn], life: StageLife) -> Result<String> {
        let stage = match life {
            StageLife::Session => format!("pg_temp.{}", identifier(&name.name)),
            StageLife::Durable => ddl::table(name),
        };
        self.execute(&format!("CREATE TABLE {stage} ({})", ddl::columns(columns))).await?;
        Ok(stage)
    }

    async fn empty_stage(&mut self, stage: &str) -> Result<()> {
        self.execute(&format!("TRUNCATE {stage}")).await?;
        Ok(())
    }

    async fn drop_session_stage(&mut self, stage: &str) -> Result<()> {
        self.execute(&format!("DROP TABLE {stage}")).await?;
        Ok(())
    }

    async fn analyze_stage(&mut self, stage: &str) -> Result<()> {
        self.execute(&format!("ANALYZE {stage} (seq, action)")).await?;
        Ok(())
    }

    async fn index_stage(&mut self, name: &TableName) -> Result<()> {
        self.execute(&format!("CREATE INDEX ON {} (seq)", ddl::table(name))).await?;
        Ok(())
    }

    async fn raise_sequence(&mut self, sequence: &str, number: i64) -> Result<()> {
        let raise = format!(
            "SELECT setval(seqrelid, LEAST($2, seqmax)) FROM {sequence} s, pg_sequence WHERE seqrelid = $1::text::regclass AND $2 >= s.last_value"
        );
        self.session.query(Statement::frequent(raise), &[&sequence, &number]).await.map(drop)
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}
