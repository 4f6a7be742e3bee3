//! The HTTP client with which `submit`, `ps` and the other remote commands talk to a server.

pub mod follow;
pub mod upload;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use fthost_server::api::{Job, Refusal};
use fthost_types::{Error, Reason, Result};
use reqwest::{Certificate, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

/// The address at which `fthost serve` listens, and at which clients look for it, unless they are given another.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";

/// The token is only ever read from the environment, since other users can see a command line.
const TOKEN_VARIABLE: &str = "FTHOST_TOKEN";

/// The flags that say how to reach a server.
#[derive(Args)]
#[command(next_help_heading = "Server (the token is FTHOST_TOKEN)")]
pub struct ServerArguments {
    /// The server's address
    #[arg(long, env = "FTHOST_SERVER", value_name = "URL", default_value = DEFAULT_ADDRESS)]
    server: String,
    /// A certificate in PEM to trust, besides the system's
    #[arg(long, env = "FTHOST_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

/// A client of one server's API, with a tenant's token.
pub struct Client {
    http: reqwest::Client,
    base_url: String,
    token: String,
}

impl ServerArguments {
    /// Builds a client. It sends nothing yet.
    pub fn connect(&self) -> Result<Client> {
        let token = token_from_environment()?;
        let given = self.server.trim().trim_end_matches('/');
        let base_url = if given.contains("://") { given.to_owned() } else { format!("http://{given}") };
        let url = Url::parse(&base_url).map_err(|cause| {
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
            builder = builder.tls_certs_merge(read_certificates(path)?);
        }
        let http = builder.build().map_err(|cause| connection_error(&base_url, &cause))?;
        Ok(Client { http, base_url, token })
    }
}

fn token_from_environment() -> Result<String> {
    let value = std::env::var(TOKEN_VARIABLE).unwrap_or_default();
    let token = value.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message = format!("{TOKEN_VARIABLE} is not set to a token; the server's operator gives one out");
        return Err(Error::invalid(Reason::Usage, message));
    }
    Ok(token.to_owned())
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(path).map_err(|cause| Error::io(path.display(), &cause))?;
    match Certificate::from_pem_bundle(&pem) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::invalid(Reason::BadFile, format!("{}: holds no certificate in PEM", path.display()))),
    }
}

/// Describes a failed request by its root cause, such as a refused connection.
fn connection_error(base_url: &str, cause: &reqwest::Error) -> Error {
    let mut root_cause: &dyn std::error::Error = cause;
    while let Some(source) = root_cause.source() {
        root_cause = source;
    }
    Error::failed(Reason::Unreachable, format!("{base_url}: {root_cause}; check FTHOST_SERVER"))
}

impl Client {
    /// Starts a request for `route`, which is relative to `/v1/`.
    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1/{route}", self.base_url)).bearer_auth(&self.token)
    }

    pub fn connection_error(&self, cause: &reqwest::Error) -> Error {
        connection_error(&self.base_url, cause)
    }

    /// Sends a request. If the server refuses it, this returns the error that the server gave.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|cause| self.connection_error(&cause))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match response.json().await {
            Ok(Refusal { error }) => Err(error),
            Err(_) => {
                let message =
                    format!("{}: answered {status}, and not as fthost does; check FTHOST_SERVER", self.base_url);
                Err(Error::failed(Reason::Unreachable, message))
            }
        }
    }

    /// Sends a request, and parses the answer as JSON.
    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request).await?.json().await.map_err(|cause| self.connection_error(&cause))
    }

    pub async fn job(&self, id: u64) -> Result<Job> {
        self.json(self.request(Method::GET, &format!("jobs/{id}"))).await
    }
}
