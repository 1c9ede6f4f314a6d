//! Sets up TLS for a SQL catalog on PostgreSQL, as `sslmode` asks.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::BoxFuture;
use openssl::pkey::PKey;
use openssl::ssl::{ConnectConfiguration, SslConnector, SslConnectorBuilder, SslMethod, SslVerifyMode};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use pipeline_api::{Code, Error, Result, SslMode};
use postgres_openssl::{TlsConnector, TlsStream};
use tokio_postgres::Socket;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

/// Each certificate or key is the path of a PEM file, or that file's text.
#[derive(Clone)]
pub struct TlsSettings {
    pub mode: SslMode,
    /// The authorities to trust. Without this, the system's are trusted.
    pub authority: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

/// The TLS of one connection. Its files are read only once the server has agreed to TLS.
#[derive(Clone)]
pub struct Handshake {
    settings: TlsSettings,
    host: String,
    has_begun: Arc<AtomicBool>,
}

pub fn tls_failure(cause: impl fmt::Display) -> Error {
    Error::new(Code::Tls, format!("error occurred while attempting to establish a TLS connection: {cause}"))
}

impl Handshake {
    pub fn new(settings: &TlsSettings) -> Self {
        Self { settings: settings.clone(), host: String::new(), has_begun: Arc::default() }
    }

    /// Whether the mode demands TLS, and neither this nor a clone has got as far as a handshake.
    pub fn is_outstanding(&self) -> bool {
        self.settings.mode >= SslMode::Require && !self.has_begun.load(Ordering::Acquire)
    }
}

impl MakeTlsConnect<Socket> for Handshake {
    type Stream = TlsStream<Socket>;
    type TlsConnect = Self;
    type Error = Infallible;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self, Infallible> {
        Ok(Self { host: host.to_owned(), ..self.clone() })
    }
}

impl TlsConnect<Socket> for Handshake {
    type Stream = TlsStream<Socket>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Stream>>;

    fn connect(self, socket: Socket) -> Self::Future {
        self.has_begun.store(true, Ordering::Release);
        Box::pin(async move {
            let connector = TlsConnector::new(configure(&self.settings)?, &self.host);
            connector.connect(socket).await.map_err(tls_failure)
        })
    }
}

fn configure(settings: &TlsSettings) -> Result<ConnectConfiguration> {
    let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(tls_failure)?;
    if settings.mode < SslMode::VerifyCa {
        builder.set_verify(SslVerifyMode::NONE);
    } else if let Some(authorities) = &settings.authority {
        trust_only(&mut builder, &read_pem(authorities)?)?;
    } else {
        trust_system(&mut builder);
    }
    if let (Some(certificate), Some(key)) = (&settings.certificate, &settings.key) {
        identify(&mut builder, &read_pem(certificate)?, &read_pem(key)?)?;
    }

    let configuration = builder.build().configure().map_err(tls_failure)?;
    Ok(configuration.verify_hostname(settings.mode == SslMode::VerifyFull))
}

/// `verify-ca` checks no name, so with the system's authorities as well it would accept any public certificate.
fn trust_only(builder: &mut SslConnectorBuilder, authorities: &[u8]) -> Result<()> {
    let mut store = X509StoreBuilder::new().map_err(tls_failure)?;
    for authority in X509::stack_from_pem(authorities).map_err(tls_failure)? {
        store.add_cert(authority).map_err(tls_failure)?;
    }
    builder.set_cert_store(store.build());
    Ok(())
}

/// OpenSSL is linked statically, so it does not know where this system keeps its authorities.
fn trust_system(builder: &mut SslConnectorBuilder) {
    let found = openssl_probe::probe();
    // A place that cannot be read must not keep the others from being used.
    if let Some(file) = &found.cert_file {
        let _ = builder.load_verify_locations(Some(file), None);
    }
    for folder in &found.cert_dir {
        let _ = builder.load_verify_locations(None, Some(folder));
    }
}

/// `certificates` has the client's own certificate, and then those of the authorities above it.
fn identify(builder: &mut SslConnectorBuilder, certificates: &[u8], key: &[u8]) -> Result<()> {
    // The empty passphrase keeps OpenSSL from asking the terminal for one.
    let key = PKey::private_key_from_pem_passphrase(key, b"").map_err(tls_failure)?;
    let mut chain = X509::stack_from_pem(certificates).map_err(tls_failure)?.into_iter();
    let Some(own) = chain.next() else {
        return Err(tls_failure("at least one certificate must be provided to create an identity"));
    };

    builder.set_certificate(&own).map_err(tls_failure)?;
    builder.set_private_key(&key).map_err(tls_failure)?;
    for authority in chain {
        builder.add_extra_chain_cert(authority).map_err(tls_failure)?;
    }
    Ok(())
}

fn read_pem(setting: &str) -> Result<Vec<u8>> {
    if setting.trim_start().starts_with("-----BEGIN") {
        return Ok(setting.as_bytes().to_vec());
    }
    std::fs::read(setting).map_err(|cause| tls_failure(format!("cannot read {setting}: {cause}")))
}
