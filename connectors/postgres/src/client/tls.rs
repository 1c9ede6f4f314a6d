//! Configures OpenSSL from the `ssl.` options.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslConnector, SslMethod, SslVerifyMode};
use openssl::x509::store::X509StoreBuilder;
use pipeline_api::{Code, Error, Login, Result, SslMode};
use postgres_openssl::MakeTlsConnector;
use tokio_postgres::Socket;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

/// With no `ssl.ca`, the connection is encrypted and the certificate is not checked.
pub fn connector(login: &Login) -> Result<SslConnector> {
    let failed = |cause: ErrorStack| Error::new(Code::Tls, cause.to_string());
    let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(failed)?;

    builder.set_verify(if login.ca.is_some() { SslVerifyMode::PEER } else { SslVerifyMode::NONE });
    if let Some(ca) = &login.ca {
        // An empty store takes the place of the system's, so that only `ssl.ca` is trusted.
        builder.set_cert_store(X509StoreBuilder::new().map_err(failed)?.build());
        builder.set_ca_file(ca).map_err(|cause| Error::io("read `ssl.ca`", ca, cause))?;
    }

    if let Some((cert, key)) = &login.identity {
        builder.set_certificate_chain_file(cert).map_err(|cause| Error::io("read `ssl.cert`", cert, cause))?;
        let private_key = read_private_key(key)?;
        builder.set_private_key(&private_key).map_err(|cause| Error::io("use `ssl.key`", key, cause))?;
    }
    Ok(builder.build())
}

fn read_private_key(path: &Path) -> Result<PKey<Private>> {
    let pem = std::fs::read(path).map_err(|cause| Error::io("read `ssl.key`", path, cause))?;
    // The empty passphrase keeps OpenSSL from asking the terminal for one.
    PKey::private_key_from_pem_passphrase(&pem, b"")
        .map_err(|_| Error::io("read `ssl.key`", path, "it is not an unencrypted PEM key"))
}

/// The same connector for tokio-postgres. It sets `has_begun` when a handshake begins.
pub fn session_connector(login: &Login, has_begun: Arc<AtomicBool>) -> Result<Observed<MakeTlsConnector>> {
    let mut inner = MakeTlsConnector::new(connector(login)?);
    let verifies_hostname = login.ssl == SslMode::VerifyFull;
    inner.set_callback(move |connection, _| {
        connection.set_verify_hostname(verifies_hostname);
        Ok(())
    });
    Ok(Observed { inner, has_begun })
}

/// A connector that notes when a handshake begins. tokio-postgres has no typed error for a server that offers no TLS, and
/// this tells that case from the failures that come later.
pub struct Observed<T> {
    inner: T,
    has_begun: Arc<AtomicBool>,
}

impl<T: MakeTlsConnect<Socket>> MakeTlsConnect<Socket> for Observed<T> {
    type Stream = T::Stream;
    type TlsConnect = Observed<T::TlsConnect>;
    type Error = T::Error;

    fn make_tls_connect(&mut self, domain: &str) -> Result<Self::TlsConnect, Self::Error> {
        Ok(Observed { inner: self.inner.make_tls_connect(domain)?, has_begun: self.has_begun.clone() })
    }
}

impl<T: TlsConnect<Socket>> TlsConnect<Socket> for Observed<T> {
    type Stream = T::Stream;
    type Error = T::Error;
    type Future = T::Future;

    fn connect(self, socket: Socket) -> Self::Future {
        self.has_begun.store(true, Ordering::Release);
        self.inner.connect(socket)
    }
}
