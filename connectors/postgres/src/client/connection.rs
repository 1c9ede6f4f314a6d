//! A small blocking client for the two things that tokio-postgres cannot do: replication, and handing over rows as the
//! bytes that they arrived in.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use pipeline_api::{Error, Result, SslMode};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::{backend, frontend};

use super::session::{self, KEEPALIVE};
use crate::config::Server;

const BUFFER_BYTES: usize = 256 << 10;
/// Small enough to fill while the log's reader pauses.
const LOOPBACK_BUFFER_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 5;

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// OpenSSL asks for each record's header and body apart, and the server sends a record for every change.
struct ReadAhead(io::BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads every record that has arrived, as a read from a plain socket would.
struct Tls(openssl::ssl::SslStream<ReadAhead>);

impl Read for Tls {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = self.0.read(buffer)?;
        while filled > 0 && filled < buffer.len() && !self.0.get_ref().0.buffer().is_empty() {
            // An error comes again on the next call, after these bytes have been used.
            let Ok(more @ 1..) = self.0.read(&mut buffer[filled..]) else { break };
            filled += more;
        }
        Ok(filled)
    }
}

impl Write for Tls {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Splits the first message off `bytes`, if it is complete: its tag, its body and what follows.
pub fn split_message(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let ([tag, length @ ..], rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let (body, rest) = rest.split_at_checked((u32::from_be_bytes(*length) as usize).saturating_sub(4))?;
    Some((*tag, body, rest))
}

/// Shuts a connection when dropped, so that a thread which is blocked on it ends.
pub struct Hangup(Option<TcpStream>);

impl Hangup {
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for Hangup {
    fn drop(&mut self) {
        if let Some(socket) = &self.0 {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub struct Connection {
    server: Server,
    socket: TcpStream,
    stream: Box<dyn Stream>,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// See [`crate::types::encoding`].
    pub is_sql_ascii: bool,
}

impl Connection {
    pub fn open(server: &Server, for_replication: bool) -> Result<Self> {
        let socket = dial(server, for_replication).map_err(|cause| lost(server, cause))?;
        let stream = secure(server, socket.try_clone().map_err(|cause| lost(server, cause))?)?;
        let mut connection = Self {
            server: server.clone(),
            socket,
            stream,
            buffer: vec![0; BUFFER_BYTES],
            unread: 0..0,
            is_sql_ascii: false,
        };
        let parameters = [
            ("user", server.login.user.as_str()),
            ("database", &server.database),
            ("application_name", &server.application),
            ("client_encoding", "UTF8"),
            ("options", session::SETTINGS),
            ("replication", if for_replication { "database" } else { "false" }),
        ];
        connection.send(|out| frontend::startup_message(parameters, out))?;
        connection.authenticate()?;
        // The decoder's own locks are on the catalog, and it cannot try again.
        let patience = if for_replication { "SET lock_timeout = 0" } else { session::END_WITH_CLIENT };
        let settings = [session::SET_SEARCH_PATH, patience, crate::types::encoding::TAKE_RAW_BYTES].join("; ");
        connection.is_sql_ascii = connection.value(&settings)? == "SQL_ASCII";
        connection.set_read_timeout(None)?;
        Ok(connection)
    }

    fn authenticate(&mut self) -> Result<()> {
        let server = self.server.clone();
        let password = server.login.password.expose().as_bytes();
        let refused = |cause: io::Error| Error::fatal(format!("{server}: authentication failed: {cause}"));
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
                Some(backend::Message::ErrorResponse(body)) => return Err(report(&server, &body).1),
                Some(backend::Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    pub fn hangup(&self) -> Result<Hangup> {
        self.socket.try_clone().map(|socket| Hangup(Some(socket))).map_err(|cause| lost(&self.server, cause))
    }

    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.socket.set_read_timeout(timeout).map_err(|cause| lost(&self.server, cause))
    }

    pub fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode(&mut message).map_err(|cause| Error::fatal(format!("cannot send to {}: {cause}", self.server)))?;
        self.stream.write_all(&message).map_err(|cause| lost(&self.server, cause))
    }

    /// Reads once from the socket, and returns how many bytes came: none if the read timed out.
    pub fn fill(&mut self) -> Result<usize> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.unread.len() == self.buffer.len() {
            let needed = self.next_length().unwrap_or(0).max(self.buffer.len()) + BUFFER_BYTES;
            self.buffer.reserve_exact(needed - self.buffer.len());
            self.buffer.resize(needed, 0);
        } else if self.unread.len() < BUFFER_BYTES / 2 && self.buffer.len() > 16 * BUFFER_BYTES {
            self.buffer.truncate(BUFFER_BYTES);
            self.buffer.shrink_to_fit();
        }
        match self.stream.read(&mut self.buffer[self.unread.end..]) {
            Ok(0) => Err(lost(&self.server, "the connection was closed")),
            Ok(bytes) => {
                self.unread.end += bytes;
                Ok(bytes)
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            Err(cause) => Err(lost(&self.server, cause)),
        }
    }

    /// That of the first unread message, with its header, once the header has arrived.
    fn next_length(&self) -> Option<usize> {
        let [_, length @ ..] = self.unread().first_chunk::<HEADER_BYTES>()?;
        Some(u32::from_be_bytes(*length) as usize + 1)
    }

    /// The length of the first unread message, if it is more than a row may take.
    pub fn excessive_length(&self) -> Option<usize> {
        self.next_length().filter(|length| self.server.budget.is_some_and(|budget| *length > budget.largest_row()))
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    pub fn consume(&mut self, bytes: usize) -> &[u8] {
        self.unread.start += bytes;
        &self.buffer[self.unread.start - bytes..self.unread.start]
    }

    /// The next message, with its header.
    fn next_frame(&mut self) -> Result<&[u8]> {
        loop {
            if self.excessive_length().is_some() {
                return Err(Error::fatal("a row is too large"));
            }
            if let Some((_, body, _)) = split_message(self.unread()) {
                return Ok(self.consume(HEADER_BYTES + body.len()));
            }
            if self.fill()? == 0 && self.socket.read_timeout().is_ok_and(|timeout| timeout.is_some()) {
                return Err(self.server.login.timed_out());
            }
        }
    }

    /// The SQLSTATE and the error in an error message, given with its header.
    pub fn error_in(server: &Server, frame: &[u8]) -> (String, Error) {
        match backend::Message::parse(&mut BytesMut::from(frame)) {
            Ok(Some(backend::Message::ErrorResponse(body))) => report(server, &body),
            _ => (String::new(), lost(server, "it sent a damaged message")),
        }
    }

    /// Runs statements, and gives each row's message body to `on_row`. It returns when they end, or when a replication
    /// stream begins. After an error the connection must be dropped, or [rolled back](Connection::roll_back).
    pub fn query(&mut self, sql: &str, mut on_row: impl FnMut(&[u8]) -> Result<()>) -> Result<(), QueryError> {
        self.send(|out| frontend::query(sql, out))?;
        loop {
            match self.next_frame()? {
                [b'D', _, _, _, _, body @ ..] => on_row(body)?,
                [b'Z' | b'W', ..] => return Ok(()),
                frame @ [b'E', ..] => {
                    let frame = frame.to_vec();
                    let (code, error) = Self::error_in(&self.server, &frame);
                    return Err(QueryError { code, error });
                }
                _ => {}
            }
        }
    }

    /// Ends a transaction in which a statement has failed.
    pub fn roll_back(&mut self) -> Result<()> {
        while !self.next_frame()?.starts_with(b"Z") {}
        Ok(self.row("ROLLBACK").map(drop)?)
    }

    /// The last row of the statements as text, with NULL as an empty string. Empty if there is no row.
    pub fn row(&mut self, sql: &str) -> Result<Vec<String>, QueryError> {
        let mut row = Vec::new();
        self.query(sql, |body| {
            let text =
                |field: Result<Option<&[u8]>>| Ok(String::from_utf8_lossy(field?.unwrap_or_default()).into_owned());
            row = fields(body).map(text).collect::<Result<_>>()?;
            Ok(())
        })?;
        Ok(row)
    }

    pub fn value(&mut self, sql: &str) -> Result<String, QueryError> {
        Ok(self.row(sql)?.into_iter().next().unwrap_or_default())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Without a goodbye the server logs an error.
        let _ = self.send(|out| {
            frontend::terminate(out);
            Ok(())
        });
    }
}

pub struct QueryError {
    /// The SQLSTATE, if the server reported the error.
    pub code: String,
    pub error: Error,
}

impl From<Error> for QueryError {
    fn from(error: Error) -> Self {
        Self { code: String::new(), error }
    }
}

impl From<QueryError> for Error {
    fn from(failed: QueryError) -> Self {
        failed.error
    }
}

/// The values in a row's message body.
pub fn fields(body: &[u8]) -> impl Iterator<Item = Result<Option<&[u8]>>> {
    let mut rest = body.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        rest = after;
        let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else { return Some(Ok(None)) };
        Some(rest.split_off(..length).map(Some).ok_or_else(|| Error::transient("PostgreSQL sent a damaged row")))
    })
}

fn lost(server: &Server, cause: impl std::fmt::Display) -> Error {
    server.login.lost(cause)
}

fn report(server: &Server, body: &backend::ErrorResponseBody) -> (String, Error) {
    let field = |kind| {
        let field = body.fields().find(|field| Ok(field.type_() == kind)).ok().flatten();
        field.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned()).unwrap_or_default()
    };
    (field(b'C'), session::server_error(server, &field(b'C'), &field(b'M')))
}

fn dial(server: &Server, for_replication: bool) -> io::Result<TcpStream> {
    let connect = |address: SocketAddr| {
        let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
        // Over loopback the server pays for each packet's whole way. Over a network, a small buffer would limit the speed.
        if for_replication && address.ip().is_loopback() {
            socket.set_recv_buffer_size(LOOPBACK_BUFFER_BYTES)?;
        }
        socket.connect_timeout(&address.into(), server.login.connect_timeout).map(|()| TcpStream::from(socket))
    };
    let mut socket = Err(io::Error::other("the host has no address"));
    for address in (server.login.host.as_str(), server.login.port).to_socket_addrs()? {
        socket = socket.or_else(|_| connect(address));
    }
    let socket = socket?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(server.login.connect_timeout))?;
    let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    Ok(socket)
}

fn secure(server: &Server, mut socket: TcpStream) -> Result<Box<dyn Stream>> {
    if server.login.ssl == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    let mut answer = [0];
    frontend::ssl_request(&mut request);
    socket.write_all(&request).and_then(|()| socket.read_exact(&mut answer)).map_err(|cause| lost(server, cause))?;
    match (answer, server.login.ssl) {
        ([b'S'], _) => {
            let socket = ReadAhead(io::BufReader::with_capacity(BUFFER_BYTES, socket));
            let connection = session::tls(&server.login)?.configure().map_err(|cause| lost(server, cause))?;
            let stream =
                connection.verify_hostname(server.login.ssl == SslMode::VerifyFull).connect(&server.login.host, socket);
            Ok(Box::new(Tls(stream.map_err(|_| lost(server, "the TLS handshake failed"))?)))
        }
        (_, mode) if mode >= SslMode::Require => Err(server.login.lacks_tls()),
        _ => Ok(Box::new(socket)),
    }
}
