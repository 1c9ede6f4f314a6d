//! The socket beneath a blocking connection, with or without TLS.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};

use bytes::BytesMut;
use openssl::ssl::SslStream;
use pipeline_api::{Login, Result, SslMode};
use postgres_protocol::message::frontend;

use super::settings::KEEPALIVE;
use super::tls;

const TLS_BUFFER_BYTES: usize = 256 << 10;
/// This receive buffer is small enough to fill while the log's receiver pauses.
const LOOPBACK_BUFFER_BYTES: usize = 64 << 10;

/// What a connection is opened for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Sql,
    Replication,
}

/// A stream of bytes in both directions, which may be encrypted.
pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// Connects to the first of the host's addresses that answers. Reads time out after `connect.timeout`.
pub fn connect(login: &Login, mode: Mode) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the host has no address"));
    for address in (login.host.as_str(), login.port).to_socket_addrs()? {
        outcome = connect_to(address, login, mode);
        if outcome.is_ok() {
            break;
        }
    }

    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(login.connect_timeout))?;
    let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    Ok(socket)
}

fn connect_to(address: SocketAddr, login: &Login, mode: Mode) -> io::Result<TcpStream> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
    // Over loopback the server's own process delivers each packet, so a full buffer saves it work by gathering its
    // messages into fewer packets. Over a network, a small buffer would limit the speed.
    if mode == Mode::Replication && address.ip().is_loopback() {
        socket.set_recv_buffer_size(LOOPBACK_BUFFER_BYTES)?;
    }
    socket.connect_timeout(&address.into(), login.connect_timeout)?;
    Ok(socket.into())
}

/// Switches to TLS, as far as `ssl.mode` asks for it and the server offers it.
pub fn negotiate_tls(login: &Login, mut socket: TcpStream) -> Result<Box<dyn Stream>> {
    if login.ssl == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let offers_tls = request_tls(&mut socket).map_err(|cause| login.lost(cause))?;
    if !offers_tls {
        return if login.ssl >= SslMode::Require { Err(login.lacks_tls()) } else { Ok(Box::new(socket)) };
    }

    let socket = BufferedSocket(BufReader::with_capacity(TLS_BUFFER_BYTES, socket));
    let configuration = tls::connector(login)?.configure().map_err(|cause| login.lost(cause))?;
    let stream = configuration
        .verify_hostname(login.ssl == SslMode::VerifyFull)
        .connect(&login.host, socket)
        .map_err(|_| login.lost("the TLS handshake failed"))?;
    Ok(Box::new(TlsStream(stream)))
}

/// Returns whether the server agrees to TLS.
fn request_tls(socket: &mut TcpStream) -> io::Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request)?;

    let mut answer = [0];
    socket.read_exact(&mut answer)?;
    Ok(answer == *b"S")
}

/// Saves system calls beneath TLS. OpenSSL reads each record's header and body separately, and the server sends a record
/// for every change.
struct BufferedSocket(BufReader<TcpStream>);

impl Read for BufferedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for BufferedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One read returns every record that has arrived, as a read from a plain socket would.
struct TlsStream(SslStream<BufferedSocket>);

impl TlsStream {
    fn has_buffered_bytes(&self) -> bool {
        !self.0.get_ref().0.buffer().is_empty()
    }
}

impl Read for TlsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = self.0.read(buffer)?;
        while filled > 0 && filled < buffer.len() && self.has_buffered_bytes() {
            // An error comes again on the next call, after these bytes have been used.
            let Ok(more @ 1..) = self.0.read(&mut buffer[filled..]) else { break };
            filled += more;
        }
        Ok(filled)
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shuts a socket down when it is dropped, so that a thread which is blocked on that socket ends.
pub struct DisconnectGuard(Option<TcpStream>);

impl DisconnectGuard {
    pub(super) fn new(socket: &TcpStream) -> io::Result<Self> {
        Ok(Self(Some(socket.try_clone()?)))
    }

    /// Leaves the socket open.
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for DisconnectGuard {
    fn drop(&mut self) {
        if let Some(socket) = &self.0 {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
