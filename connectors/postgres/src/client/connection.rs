//! A small blocking client for the two things that tokio-postgres cannot do: replication, and handing over rows as the
//! bytes that they arrived in.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use pipeline_api::{Code, Error, Result, Secret};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::{backend, frontend};
use tokio::runtime::Handle;

use super::server::Server;
use super::settings::{self, Encoding};
use super::statement::{Statement, logged_sql};
use super::transport::{self, DisconnectGuard, Mode, Stream};
use super::{sqlstate, wire};

/// The usual size of the read buffer. It grows to hold a larger message.
const BUFFER_BYTES: usize = 256 << 10;
/// A buffer that has grown past this size shrinks again once its large message has been consumed.
const MAX_IDLE_BUFFER_BYTES: usize = 16 * BUFFER_BYTES;

/// Runs work with a [`Connection`] on a thread that may block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::new(Code::Internal, cause.to_string()))?
}

pub struct Connection {
    server: Server,
    /// The socket beneath `stream`, kept for its timeouts and to shut it down.
    socket: TcpStream,
    stream: Box<dyn Stream>,
    buffer: Vec<u8>,
    /// The part of `buffer` that has arrived and has not been consumed.
    unread: Range<usize>,
    pub encoding: Encoding,
}

impl Connection {
    /// It must be called through [`blocking`].
    pub fn open(server: &Server, mode: Mode) -> Result<Self> {
        let started = Instant::now();
        let login = &server.login;
        let runtime = Handle::try_current().map_err(|cause| Error::new(Code::Internal, cause.to_string()))?;
        let password = runtime.block_on(login.password())?;
        let socket = transport::connect(login, mode).map_err(|cause| login.lost(cause))?;
        let stream = transport::negotiate_tls(login, socket.try_clone().map_err(|cause| login.lost(cause))?)?;
        let mut connection = Self {
            server: server.clone(),
            socket,
            stream,
            buffer: vec![0; BUFFER_BYTES],
            unread: 0..0,
            encoding: Encoding::Utf8,
        };

        let parameters = [
            ("user", login.user.as_str()),
            ("database", &server.database),
            ("application_name", &server.application),
            ("client_encoding", "UTF8"),
            ("options", settings::STARTUP_OPTIONS),
            ("replication", if mode == Mode::Replication { "database" } else { "false" }),
        ];
        connection.send(|out| frontend::startup_message(parameters, out))?;
        connection.authenticate(&password)?;
        tracing::debug!("opened a connection to {server} in mode {mode:?}, in {:?}", started.elapsed());

        let mode_setting = match mode {
            Mode::Sql => settings::SET_CONNECTION_CHECK,
            // The server's decoder locks only the catalog, and it cannot try again after a timeout.
            Mode::Replication => "SET lock_timeout = 0",
        };
        let setup = [
            settings::SET_NO_TRANSACTION_TIMEOUT,
            settings::SET_SEARCH_PATH,
            mode_setting,
            settings::SET_CLIENT_ENCODING,
        ]
        .join("; ");
        connection.encoding = Encoding::of_database(&connection.value(setup)?);
        connection.set_read_timeout(None)?;
        Ok(connection)
    }

    /// Answers the server's challenges until it is ready for a query.
    fn authenticate(&mut self, password: &Secret) -> Result<()> {
        let server = self.server.clone();
        let password = password.expose().as_bytes();
        let refused =
            |cause: io::Error| Error::new(Code::LoginRefused, format!("{server}: authentication failed: {cause}"));
        let mut scram = sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported());
        loop {
            let mut message = BytesMut::from(self.next_frame()?);
            match backend::Message::parse(&mut message).map_err(refused)? {
                Some(backend::Message::AuthenticationCleartextPassword) => {
                    self.send(|out| frontend::password_message(password, out))?;
                }
                Some(backend::Message::AuthenticationMd5Password(body)) => {
                    let hash = md5_hash(server.login.user.as_bytes(), password, body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out))?;
                }
                Some(backend::Message::AuthenticationSasl(_)) => {
                    self.send(|out| frontend::sasl_initial_response(sasl::SCRAM_SHA_256, scram.message(), out))?;
                }
                Some(backend::Message::AuthenticationSaslContinue(body)) => {
                    scram.update(body.data()).map_err(refused)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out))?;
                }
                Some(backend::Message::AuthenticationSaslFinal(body)) => scram.finish(body.data()).map_err(refused)?,
                Some(backend::Message::ErrorResponse(body)) => return Err(reported_error(&server, &body).error),
                Some(backend::Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    pub fn disconnect_guard(&self) -> Result<DisconnectGuard> {
        DisconnectGuard::new(&self.socket).map_err(|cause| self.lost(cause))
    }

    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.socket.set_read_timeout(timeout).map_err(|cause| self.lost(cause))
    }

    /// Sends the message that `encode` writes.
    pub fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode(&mut message)
            .map_err(|cause| Error::new(Code::Internal, format!("cannot send to {}: {cause}", self.server)))?;
        self.stream.write_all(&message).map_err(|cause| self.lost(cause))
    }

    /// Tells the server that we are leaving.
    pub fn terminate(&mut self) -> Result<()> {
        self.send(|out| {
            frontend::terminate(out);
            Ok(())
        })
    }

    /// Reads once from the socket, and returns how many bytes came. That is zero if the read has timed out.
    pub fn fill(&mut self) -> Result<usize> {
        self.prepare_buffer();
        match self.stream.read(&mut self.buffer[self.unread.end..]) {
            Ok(0) => Err(self.lost("the connection was closed")),
            Ok(bytes) => {
                self.unread.end += bytes;
                Ok(bytes)
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            Err(cause) => Err(self.lost(cause)),
        }
    }

    /// Moves the unread bytes to the front, and leaves free space after them.
    fn prepare_buffer(&mut self) {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();

        if self.unread.len() == self.buffer.len() {
            let message_length = wire::frame_length(self.unread()).unwrap_or(0);
            let needed = message_length.max(self.buffer.len()) + BUFFER_BYTES;
            self.buffer.reserve_exact(needed - self.buffer.len());
            self.buffer.resize(needed, 0);
        } else if self.unread.len() < BUFFER_BYTES / 2 && self.buffer.len() > MAX_IDLE_BUFFER_BYTES {
            self.buffer.truncate(BUFFER_BYTES);
            self.buffer.shrink_to_fit();
        }
    }

    /// The length of the first unread message, if that is more than a row may take.
    pub fn oversized_length(&self) -> Option<usize> {
        let length = wire::frame_length(self.unread())?;
        let limit = self.server.budget?.largest_row();
        (length > limit).then_some(length)
    }

    /// The bytes that have arrived and have not been consumed.
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Takes this many of the unread bytes.
    pub fn consume(&mut self, bytes: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += bytes;
        &self.buffer[start..self.unread.start]
    }

    /// Waits for the next message, and returns it with its header.
    fn next_frame(&mut self) -> Result<&[u8]> {
        loop {
            if self.oversized_length().is_some() {
                return Err(Error::new(Code::TooLarge, "a row is too large"));
            }
            if let Some(frame) = wire::split_frame(self.unread()) {
                return Ok(self.consume(wire::HEADER_BYTES + frame.body.len()));
            }
            if self.fill()? == 0 && self.socket.read_timeout().is_ok_and(|timeout| timeout.is_some()) {
                return Err(self.server.login.timed_out());
            }
        }
    }

    /// Reads the [`wire::ERROR_RESPONSE`] message that `frame` starts with.
    pub fn parse_error(&self, frame: &[u8]) -> QueryError {
        match backend::Message::parse(&mut BytesMut::from(frame)) {
            Ok(Some(backend::Message::ErrorResponse(body))) => reported_error(&self.server, &body),
            _ => self.lost("it sent a damaged message").into(),
        }
    }

    /// Runs statements, and gives the body of each row's message to `on_row`. It returns when they end, or when a
    /// replication stream begins. After an error the connection must be dropped, or [rolled back](Connection::roll_back).
    pub fn query(
        &mut self,
        statement: impl Into<Statement>,
        mut on_row: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), QueryError> {
        let sql = logged_sql(statement.into());
        self.send(|out| frontend::query(&sql, out))?;
        loop {
            match self.next_frame()? {
                [wire::DATA_ROW, _, _, _, _, body @ ..] => on_row(body)?,
                [wire::READY_FOR_QUERY | wire::COPY_BOTH_RESPONSE, ..] => return Ok(()),
                frame @ [wire::ERROR_RESPONSE, ..] => {
                    let frame = frame.to_vec();
                    return Err(self.parse_error(&frame));
                }
                _ => {}
            }
        }
    }

    /// Runs statements, and returns their last row as text, with NULL as an empty string. With no row, the list is empty.
    pub fn row(&mut self, statement: impl Into<Statement>) -> Result<Vec<String>, QueryError> {
        let mut row = Vec::new();
        self.query(statement, |body| {
            row.clear();
            for value in wire::row_values(body) {
                row.push(String::from_utf8_lossy(value?.unwrap_or_default()).into_owned());
            }
            Ok(())
        })?;
        Ok(row)
    }

    /// Runs statements, and returns the first value of their last row.
    pub fn value(&mut self, statement: impl Into<Statement>) -> Result<String, QueryError> {
        Ok(self.row(statement)?.into_iter().next().unwrap_or_default())
    }

    /// Ends a transaction in which a statement has failed.
    pub fn roll_back(&mut self) -> Result<()> {
        while self.next_frame()?.first() != Some(&wire::READY_FOR_QUERY) {}
        self.row("ROLLBACK")?;
        Ok(())
    }

    fn lost(&self, cause: impl std::fmt::Display) -> Error {
        self.server.login.lost(cause)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The server logs an error for a client that just goes away.
        let _ = self.terminate();
    }
}

/// The failure of a statement, for callers that expect certain failures.
pub struct QueryError {
    /// This is `None` unless the server has reported the error.
    pub sqlstate: Option<String>,
    pub error: Error,
}

impl From<Error> for QueryError {
    fn from(error: Error) -> Self {
        Self { sqlstate: None, error }
    }
}

impl From<QueryError> for Error {
    fn from(failure: QueryError) -> Self {
        failure.error
    }
}

fn reported_error(server: &Server, body: &backend::ErrorResponseBody) -> QueryError {
    let field = |kind| {
        let field = body.fields().find(|field| Ok(field.type_() == kind)).ok().flatten();
        field.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned()).unwrap_or_default()
    };
    let code = field(b'C');
    let message = field(b'M');
    QueryError { error: sqlstate::to_error(server, &code, &message), sqlstate: Some(code) }
}
