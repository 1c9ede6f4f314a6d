//! Configures the driver's TLS from the `ssl.` options.

use std::path::Path;

use mysql_async::{ClientIdentity, SslOpts};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::stack::Stack;
use openssl::x509::X509;
use pipeline_api::{Code, Error, Login, Result, SslMode};

/// With no `ssl.ca`, the connection is encrypted and the certificate is not checked.
pub fn options(login: &Login) -> Result<SslOpts> {
    let mut authorities = Vec::new();
    if let Some(path) = &login.ca {
        authorities.push(read_file(path)?.into());
    }
    let options = SslOpts::default()
        .with_danger_accept_invalid_certs(login.ca.is_none())
        .with_disable_built_in_roots(true)
        .with_danger_skip_domain_validation(login.ssl != SslMode::VerifyFull)
        .with_root_certs(authorities);

    let Some((certificate_path, key_path)) = &login.identity else { return Ok(options) };
    let Some(archive) = to_pkcs12(&read_file(certificate_path)?, &read_file(key_path)?) else {
        let message = "`ssl.cert` and `ssl.key` are not a PEM certificate and its unencrypted key";
        return Err(Error::new(Code::Tls, message));
    };
    Ok(options.with_client_identity(Some(ClientIdentity::new(archive.into()))))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::io("read", path, cause))
}

/// Packs a chain of certificates and its key as PKCS #12, since the driver takes an identity in no other form.
fn to_pkcs12(certificates_pem: &[u8], key_pem: &[u8]) -> Option<Vec<u8>> {
    let mut certificates = X509::stack_from_pem(certificates_pem).ok()?.into_iter();
    let own_certificate = certificates.next()?;
    let key = PKey::private_key_from_pem_passphrase(key_pem, b"").ok()?;

    let mut chain = Stack::new().ok()?;
    for certificate in certificates {
        chain.push(certificate).ok()?;
    }

    let archive = Pkcs12::builder().cert(&own_certificate).pkey(&key).ca(chain).build2("").ok()?;
    archive.to_der().ok()
}
