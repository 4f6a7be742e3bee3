//! Talks to a server.

pub mod follow;
pub mod upload;

use std::error::Error as _;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use fthost_server::api::{Job, Refusal};
use fthost_types::{Error, Reason, Result};
use reqwest::{Certificate, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

const TOKEN: &str = "FTHOST_TOKEN";

/// The token is only ever read from the environment, since other users can see a command line.
#[derive(Args)]
#[command(next_help_heading = "Server (the token is FTHOST_TOKEN)")]
pub struct ServerArguments {
    /// The server's address
    #[arg(long, env = "FTHOST_SERVER", value_name = "URL", default_value = crate::commands::serve::DEFAULT_ADDRESS)]
    server: String,
    /// A certificate in PEM to trust, besides the system's
    #[arg(long, env = "FTHOST_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

pub struct Client {
    http: reqwest::Client,
    base: String,
    token: String,
}

impl ServerArguments {
    pub fn connect(&self) -> Result<Client> {
        let token = std::env::var(TOKEN).ok().map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        let token = token.ok_or_else(|| {
            Error::invalid(Reason::Usage, format!("{TOKEN} is not set to a token; the server's operator gives one out"))
        })?;
        let given = self.server.trim().trim_end_matches('/');
        let base = if given.contains("://") { given.to_owned() } else { format!("http://{given}") };
        let url = Url::parse(&base).map_err(|cause| {
            Error::invalid(Reason::Usage, format!("the server {given:?} is not an address: {cause}"))
        })?;

        let mut builder = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        // A proxy for the internet could not reach this machine's loopback, and should not see the token.
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        if let Some(path) = &self.ca_cert {
            let pem = std::fs::read(path).map_err(|cause| Error::io(path.display(), &cause))?;
            let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
            builder = builder.tls_certs_merge(certificates.ok_or_else(|| {
                Error::invalid(Reason::BadFile, format!("{}: holds no certificate in PEM", path.display()))
            })?);
        }
        Ok(Client { http: builder.build().map_err(|cause| connection_error(&base, &cause))?, base, token })
    }
}

fn connection_error(base: &str, cause: &reqwest::Error) -> Error {
    let root = std::iter::successors(cause.source(), |cause| (*cause).source())
        .last()
        .map_or_else(|| cause.to_string(), ToString::to_string);
    Error::failed(Reason::Unreachable, format!("{base}: {root}; check FTHOST_SERVER"))
}

impl Client {
    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1/{route}", self.base)).bearer_auth(&self.token)
    }

    pub fn connection_error(&self, cause: &reqwest::Error) -> Error {
        connection_error(&self.base, cause)
    }

    /// A refusal is the server's own error.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|cause| self.connection_error(&cause))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let foreign = |_| {
            Error::failed(
                Reason::Unreachable,
                format!("{}: answered {status}, and not as fthost does; check FTHOST_SERVER", self.base),
            )
        };
        Err(response.json().await.map_or_else(foreign, |Refusal { error }| error))
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request).await?.json().await.map_err(|cause| self.connection_error(&cause))
    }

    pub async fn job(&self, id: u64) -> Result<Job> {
        self.json(self.request(Method::GET, &format!("jobs/{id}"))).await
    }
}
