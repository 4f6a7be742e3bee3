//! Accepts TCP connections, limits their number and how long they may stall, and terminates TLS.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use fthost_types::{Error, Reason, Result};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::limits;
use crate::options::Security;

/// How long the server keeps reading, and discarding, an upload that it has refused. Closing at once would reset the
/// connection, and the client would lose the error response.
const LINGER: Duration = Duration::from_secs(2);

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub url: String,
}

fn tls_acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let bad_file = |path: &Path, cause: &dyn std::error::Error| {
        Error::invalid(Reason::BadFile, format!("{}: {cause}", path.display()))
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|cause| bad_file(certificate, &cause))?;
    let private_key = PrivateKeyDer::from_pem_file(key).map_err(|cause| bad_file(key, &cause))?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private_key))
        .map_err(|cause| bad_file(certificate, &cause))?;
    Ok(Arc::new(config).into())
}

impl Listener {
    /// Binds `address`. Plain HTTP on an address that is not loopback is refused, unless a proxy encrypts it.
    pub async fn bind(address: SocketAddr, security: &Security) -> Result<Self> {
        let tls = match security {
            Security::Tls { certificate, key } => Some(tls_acceptor(certificate, key)?),
            Security::Loopback if !address.ip().is_loopback() => {
                let remedy = "give --tls-cert and --tls-key, or --behind-proxy if a proxy encrypts for it";
                return Err(Error::invalid(
                    Reason::Usage,
                    format!("--listen {address}: is not loopback, so tokens would travel in the clear; {remedy}"),
                ));
            }
            Security::Loopback | Security::BehindProxy => None,
        };
        let io_error = |cause| Error::io(format_args!("--listen {address}"), &cause);
        let socket = TcpListener::bind(address).await.map_err(io_error)?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", socket.local_addr().map_err(io_error)?);
        Ok(Self { socket, tls, url })
    }

    /// Accepts connections for as long as it is polled, and serves each one in a task of its own.
    pub async fn serve(&self, router: Router) {
        let permits = Arc::new(Semaphore::new(limits::MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
            match self.socket.accept().await {
                Ok((stream, _)) => {
                    let connection = serve_connection(stream, self.tls.clone(), router.clone());
                    tokio::spawn(async move {
                        let _ = connection.await;
                        drop(permit);
                    });
                }
                Err(cause) => {
                    tracing::warn!(%cause, "a connection could not be accepted");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

async fn serve_connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // With this timeout, the kernel drops a client that stops reading a download.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, limits::STALL_TIMEOUT.as_millis() as u32)?;
    // hyper closes `stream` when it is done, and this duplicate keeps the connection open to linger.
    let duplicate = stream.as_fd().try_clone_to_owned()?;
    match tls {
        Some(tls) => serve_requests(timeout(limits::HANDSHAKE_TIMEOUT, tls.accept(stream)).await??, router).await,
        None => serve_requests(stream, router).await,
    }
    let mut lingering = TcpStream::from_std(duplicate.into())?;
    lingering.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut lingering, &mut tokio::io::sink())).await??;
    Ok(())
}

async fn serve_requests(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::HANDSHAKE_TIMEOUT).max_buf_size(64 << 10);
    // An error here is the client's fault, so it is not logged for the operator.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}
