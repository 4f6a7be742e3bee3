//! Connections: how many, how slow, and whether they are encrypted.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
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

/// How long a refused upload is read on. Closing at once would reset the connection, and lose the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// What keeps tokens from crossing a network in the clear.
pub enum Security {
    Loopback,
    /// Files in PEM.
    Tls {
        certificate: PathBuf,
        key: PathBuf,
    },
    /// The operator's word that something else does.
    BehindProxy,
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub url: String,
}

fn acceptor(certificate: &PathBuf, key: &PathBuf) -> Result<TlsAcceptor> {
    let bad = |path: &PathBuf, cause: &dyn std::error::Error| {
        Error::invalid(Reason::BadFile, format!("{}: {cause}", path.display()))
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|cause| bad(certificate, &cause))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| bad(key, &cause))?;
    let builder =
        ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
    Ok(Arc::new(config.map_err(|cause| bad(certificate, &cause))?).into())
}

impl Listener {
    pub async fn bind(address: SocketAddr, security: &Security) -> Result<Self> {
        let tls = match security {
            Security::Tls { certificate, key } => Some(acceptor(certificate, key)?),
            Security::Loopback if !address.ip().is_loopback() => {
                let remedy = "give --tls-cert and --tls-key, or --behind-proxy if a proxy encrypts for it";
                return Err(Error::invalid(
                    Reason::Usage,
                    format!("--listen {address}: is not loopback, so tokens would travel in the clear; {remedy}"),
                ));
            }
            _ => None,
        };
        let io_error = |cause| Error::io(format_args!("--listen {address}"), &cause);
        let socket = TcpListener::bind(address).await.map_err(io_error)?;
        let url =
            format!("{}://{}", if tls.is_some() { "https" } else { "http" }, socket.local_addr().map_err(io_error)?);
        Ok(Self { socket, tls, url })
    }

    pub async fn serve(&self, router: Router) {
        let slots = Arc::new(Semaphore::new(limits::MAX_CONNECTIONS));
        while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
            match self.socket.accept().await {
                Ok((stream, _)) => {
                    let talk = connection(stream, self.tls.clone(), router.clone());
                    tokio::spawn(async move { (talk.await, drop(slot)) });
                }
                Err(cause) => {
                    tracing::warn!(%cause, "a connection could not be accepted");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

async fn connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel then drops a client that takes nothing of a download.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, limits::STALL_TIMEOUT.as_millis() as u32)?;
    let kept = stream.as_fd().try_clone_to_owned()?;
    match tls {
        Some(tls) => requests(timeout(limits::HANDSHAKE_TIMEOUT, tls.accept(stream)).await??, router).await,
        None => requests(stream, router).await,
    }
    let mut rest = TcpStream::from_std(kept.into())?;
    rest.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await?.map(drop)
}

async fn requests(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::HANDSHAKE_TIMEOUT).max_buf_size(64 << 10);
    // A client's fault is no news to the operator.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}
