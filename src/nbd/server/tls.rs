//! TLS, with the certificates in a folder as QEMU and nbdkit have them.

use std::fs;
use std::io::{self, IoSlice};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context as TaskContext, Poll, Waker};

use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslAcceptor, SslAcceptorBuilder, SslFiletype, SslMethod, SslOptions, SslSessionCacheMode, SslVerifyMode,
};
use openssl::x509::X509;
use openssl::x509::store::{X509Lookup, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_openssl::SslStream;
use zeroize::Zeroizing;

use crate::support::error::{Context, Error, Kind, Result, bail};

/// A server's certificate, and whom it lets in.
pub struct Tls(SslAcceptor);

/// A socket, before or after STARTTLS.
pub enum MaybeTls<S> {
    /// Before.
    Plain(S),
    /// After.
    Tls(Box<SslStream<S>>),
}

/// OpenSSL's first reason, without its source lines.
fn invalid(errors: ErrorStack) -> Error {
    Error::new(Kind::Invalid, errors.errors().first().and_then(|error| error.reason()).unwrap_or("OpenSSL refuses it"))
}

fn certificates(path: &Path) -> Result<Vec<X509>> {
    let found = X509::stack_from_pem(&fs::read(path)?).map_err(invalid)?;
    if found.is_empty() {
        bail!(Invalid, "it has no certificate in PEM format");
    }
    Ok(found)
}

/// Gives the file `name` to `load`, and names it in an error.
fn with_file<T>(folder: &Path, name: &str, load: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let path = folder.join(name);
    load(&path).context(|| format!("cannot use {}", path.display()))
}

/// Lets in only clients with a certificate from the folder's authority, unless that has revoked it.
fn require_certificates(builder: &mut SslAcceptorBuilder, folder: &Path) -> Result<()> {
    let mut store = X509StoreBuilder::new().map_err(invalid)?;
    for authority in with_file(folder, "ca-cert.pem", certificates)? {
        builder.add_client_ca(&authority).and_then(|()| store.add_cert(authority)).map_err(invalid)?;
    }
    with_file(folder, "ca-crl.pem", |path| {
        if fs::symlink_metadata(path).unless(Kind::NotFound)?.is_none() {
            return Ok(());
        }
        let path = path.to_str().ok_or(Error::new(Kind::Invalid, "its path must be UTF-8"))?;
        let lookup = store.add_lookup(X509Lookup::file()).map_err(invalid)?;
        lookup.load_crl_file(path, SslFiletype::PEM).map_err(invalid)?;
        store.set_flags(X509VerifyFlags::CRL_CHECK).map_err(invalid)
    })?;
    builder.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    builder.set_verify_cert_store(store.build()).map_err(invalid)
}

impl Tls {
    /// Reads the folder. With `verifies_peer`, clients need a certificate too.
    pub fn load(folder: &Path, verifies_peer: bool) -> Result<Self> {
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).map_err(invalid)?;
        // Each connection shows its certificate.
        builder.set_session_cache_mode(SslSessionCacheMode::OFF);
        builder.set_options(SslOptions::NO_TICKET | SslOptions::NO_RENEGOTIATION);
        builder.set_num_tickets(0).map_err(invalid)?;
        with_file(folder, "server-cert.pem", |path| {
            let mut chain = certificates(path)?;
            builder.set_certificate(&chain.remove(0)).map_err(invalid)?;
            chain.into_iter().try_for_each(|link| builder.add_extra_chain_cert(link)).map_err(invalid)
        })?;
        with_file(folder, "server-key.pem", |path| {
            // With no passphrase at all, OpenSSL would ask for one on the terminal.
            let Ok(key) = PKey::private_key_from_pem_passphrase(&Zeroizing::new(fs::read(path)?), b"") else {
                bail!(Invalid, "it must be a private key in PEM format, with no passphrase");
            };
            let loaded = builder.set_private_key(&key).and_then(|()| builder.check_private_key());
            loaded.map_err(|_| Error::new(Kind::Invalid, "it is not the key of server-cert.pem"))
        })?;
        if verifies_peer {
            require_certificates(&mut builder, folder)?;
        }
        Ok(Self(builder.build()))
    }

    pub(super) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(&self, socket: MaybeTls<S>) -> Result<MaybeTls<S>> {
        let MaybeTls::Plain(socket) = socket else { bail!(Invalid, "TLS has begun already") };
        let stream = Ssl::new(self.0.context()).and_then(|ssl| SslStream::new(ssl, socket));
        let mut stream = Box::new(stream.map_err(invalid)?);
        match (Pin::new(&mut *stream).accept().await, stream.ssl().verify_result()) {
            (Ok(()), _) => Ok(MaybeTls::Tls(stream)),
            (Err(_), verdict) if verdict.as_raw() != 0 => bail!(Denied, "its certificate is refused: {verdict}"),
            (Err(error), _) => match error.ssl_error() {
                Some(errors) => Err(invalid(errors.clone()).within("TLS has failed")),
                None => bail!(Io, "it has left during the TLS handshake, perhaps refusing our certificate"),
            },
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> MaybeTls<S> {
    /// Closes it. TLS says so first, if that needs no waiting.
    pub(super) fn close(mut self) {
        let _ = Pin::new(&mut self).poll_shutdown(&mut TaskContext::from_waker(Waker::noop()));
    }
}

macro_rules! forward {
    ($socket:ident . $method:ident ($($argument:expr),*)) => {
        match $socket.get_mut() {
            Self::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Self::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for MaybeTls<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut TaskContext<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_read(cx, buffer))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for MaybeTls<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut TaskContext<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        forward!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        all: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        forward!(self.poll_write_vectored(cx, all))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_shutdown(cx))
    }
}
