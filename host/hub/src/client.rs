//! The HTTP client for the hub: redirects, the token, retries, and the meaning of each status.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::error::Error as _;
use std::time::{Duration, SystemTime};

use fthost_types::{Bytes, Error, Reason, Result};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, HeaderMap, LINK, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::environment;
use crate::progress::FileProgress;
use crate::repo::{Repo, RepoKind, is_safe_name, is_safe_path};
use crate::reporter::Reporter;

const MAX_RETRIES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// The longest wait that the hub may ask for. It counts requests in windows of five minutes.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(360);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const MAX_LISTING: Bytes = Bytes::mib(64);
/// The most files that a repository's description lists reliably. The hub may cut a longer list short, and only the
/// paged tree has them all.
const MAX_RELIABLE_SIBLINGS: usize = 1000;
const MAX_TREE_PAGES: usize = 1000;

/// The failure of one attempt at a request.
pub enum AttemptError {
    /// Another attempt may succeed. The hub may have said how long to wait for it.
    Transient { cause: String, retry_after: Option<Duration> },
    /// Another attempt would fail in the same way.
    Fatal(Error),
}

impl AttemptError {
    pub fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), retry_after: None }
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// What the hub says about a file before it is downloaded.
pub struct FileMetadata {
    /// The commit that the requested revision points to, if the hub named it.
    pub commit: Option<String>,
    /// The file's ETag, which names its blob in the cache and is usually its hash.
    pub etag: String,
    pub size: Bytes,
}

/// The files of a repository at one commit.
pub struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
    /// The YAML header of the repository's README.
    pub repo_card: Value,
}

/// A blocking client for one repository on the hub.
pub struct Client<'a> {
    runtime: Runtime,
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
    repo: &'a Repo,
    reporter: &'a dyn Reporter,
    /// Whether any request has had a response. Until one has, a failure to connect is not retried.
    has_connected: Cell<bool>,
}

impl<'a> Client<'a> {
    pub fn new(repo: &'a Repo, reporter: &'a dyn Reporter) -> Result<Self> {
        let endpoint =
            Url::parse(&environment::endpoint()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| {
            Error::invalid(Reason::BadValue, "HF_ENDPOINT: expected an address that starts with https://")
        })?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::io("the download process", &cause))?;
        let http = reqwest::Client::builder()
            .user_agent(concat!("fthost/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(environment::stall_timeout()?)
            .build()
            .map_err(|cause| {
                Error::failed(Reason::HubUnreachable, format!("{repo}: cannot ask the hub: {}", root_cause(cause)))
            })?;
        Ok(Self {
            runtime,
            http,
            endpoint,
            token: environment::token(),
            repo,
            reporter,
            has_connected: Cell::new(false),
        })
    }

    /// Lists the files of a revision. Returns `None` if the endpoint is a mirror that has no listing of it.
    pub fn listing(&self, revision: &str) -> Result<Option<Listing>> {
        #[derive(Deserialize)]
        struct Description {
            sha: String,
            siblings: Vec<Sibling>,
            #[serde(default, rename = "cardData")]
            repo_card: Value,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let Some((description, _)) = self.json::<Description>(&self.api_url("revision", revision))? else {
            return Ok(None);
        };
        let Description { sha: commit, siblings, repo_card } = description;
        if !is_safe_name(&commit) {
            return Err(self.malformed(&format!("names the commit {commit:?}")));
        }
        let mut files: BTreeSet<_> = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        if files.len() > MAX_RELIABLE_SIBLINGS {
            files.extend(self.tree(&commit)?);
        }
        if let Some(unsafe_name) = files.iter().find(|file| !is_safe_path(file)) {
            return Err(self.malformed(&format!("lists the file {unsafe_name:?}")));
        }
        Ok(Some(Listing { commit, files, repo_card }))
    }

    /// Lists all the files of `commit` through the hub's paged API.
    fn tree(&self, commit: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        let mut url = self.api_url("tree", commit);
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_TREE_PAGES {
            let (entries, headers) = self.json::<Vec<Entry>>(&url)?.ok_or_else(|| self.not_found())?;
            files.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
            let Some(next) = next_page(&headers) else { return Ok(files) };
            url = url.join(next).map_err(|_| self.malformed("names a next page that is no address"))?;
        }
        Err(Error::unsupported(format!("{}: its list of files has more than {MAX_TREE_PAGES} pages", self.repo)))
    }

    /// Gets and parses a JSON response, with retries. Returns `None` for a 404 that names no cause.
    fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<Option<(T, HeaderMap)>> {
        self.with_retries("the list of files", || {
            let Some(mut response) = self.send(Method::GET, url, None, |_| false)? else { return Ok(None) };
            let mut body = Vec::new();
            let mut collect = |chunk: &[u8]| {
                body.extend_from_slice(chunk);
                if Bytes::from(body.len()) > MAX_LISTING {
                    let message = format!("{}: its list of files is larger than {MAX_LISTING}", self.repo);
                    return Err(Error::unsupported(message).into());
                }
                Ok(())
            };
            while self.read_chunk(&mut response, &mut collect)? {}
            let parsed = serde_json::from_slice(&body)
                .map_err(|cause| AttemptError::transient(format!("the answer is not the hub's JSON: {cause}")))?;
            Ok(Some((parsed, response.headers().clone())))
        })
    }

    /// Asks for the ETag and the size of `file`. Returns `None` if the revision has no such file.
    pub fn metadata(&self, revision: &str, file: &str) -> Result<Option<FileMetadata>> {
        let url = self.file_url(revision, file);
        self.with_retries(file, || {
            // The hub redirects to the storage of a large file, and describes the file in that redirect.
            let mut commit = None;
            let mut linked_etag = None;
            let describes_file = |headers: &HeaderMap| {
                if commit.is_none() {
                    commit = header_text(headers, "x-repo-commit").map(str::to_owned);
                }
                if linked_etag.is_none() {
                    linked_etag = header_text(headers, "x-linked-etag").map(str::to_owned);
                }
                linked_etag.is_some() && headers.contains_key("x-linked-size")
            };
            let Some(response) = self.send(Method::HEAD, &url, None, describes_file)? else { return Ok(None) };
            let headers = response.headers();
            let etag = linked_etag.as_deref().or(header_text(headers, ETAG.as_str()));
            let etag =
                etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_safe_name(etag));
            let size = header_text(headers, "x-linked-size").or(header_text(headers, CONTENT_LENGTH.as_str()));
            let (Some(etag), Some(size)) = (etag, size.and_then(|size| size.parse().ok())) else {
                return Err(self.malformed(&format!("gives no usable ETag and size for {file}")).into());
            };
            let commit = commit.filter(|commit| is_safe_name(commit));
            Ok(Some(FileMetadata { commit, etag: etag.to_owned(), size: Bytes(size) }))
        })
    }

    /// Makes one attempt to get a file from byte `start` on. The response has a status of success, or says that the
    /// range cannot be satisfied.
    pub fn get_file(&self, commit: &str, file: &str, start: Bytes) -> Result<Response, AttemptError> {
        let range = (start > Bytes::ZERO).then(|| format!("bytes={}-", start.0));
        let response = self.send(Method::GET, &self.file_url(commit, file), range.as_deref(), |_| false)?;
        response.ok_or_else(|| self.failed(file, "the hub answered 404 Not Found for a file that it has").into())
    }

    /// Hands the next piece of the body to `consume`. Returns false at the body's end.
    pub fn read_chunk(
        &self,
        response: &mut Response,
        consume: impl FnOnce(&[u8]) -> Result<(), AttemptError>,
    ) -> Result<bool, AttemptError> {
        match self.runtime.block_on(response.chunk()).map_err(|cause| AttemptError::transient(root_cause(cause)))? {
            Some(chunk) => consume(&chunk).map(|()| true),
            None => Ok(false),
        }
    }

    /// Repeats `attempt` after each transient failure. It waits as long as the hub asks, or else backs off
    /// exponentially. `subject` names the request in messages.
    pub fn with_retries<T>(&self, subject: &str, mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T> {
        let mut progress = FileProgress::new(self.reporter, format!("{}: {subject}", self.repo), Bytes::ZERO);
        let mut retries = 0;
        loop {
            progress.report(Bytes::ZERO);
            let (cause, retry_after) = match attempt() {
                Ok(value) => return Ok(value),
                Err(AttemptError::Fatal(error)) => return Err(error),
                Err(AttemptError::Transient { cause, retry_after }) => (cause, retry_after),
            };
            let wait = retry_after.unwrap_or(FIRST_BACKOFF * 2u32.pow(retries));
            if wait > MAX_RETRY_AFTER {
                return Err(self.failed(subject, &format!("{cause}, and asks for a wait of {} s", wait.as_secs())));
            }
            if retries == MAX_RETRIES {
                return Err(self.failed(subject, &cause));
            }
            if retry_after.is_some_and(|wait| !wait.is_zero()) {
                self.reporter.notice(format!("{}: {cause}; waiting {} s, as it asks", self.repo, wait.as_secs()));
            }
            progress.report(Bytes::ZERO);
            std::thread::sleep(wait);
            retries += 1;
        }
    }

    /// Sends a request and follows its redirects, until a response succeeds or `stops_at` accepts a redirect's headers.
    /// Returns `None` for a 404 that may mean a missing file.
    fn send(
        &self,
        method: Method,
        url: &Url,
        range: Option<&str>,
        mut stops_at: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<Option<Response>, AttemptError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(RANGE, range);
            }
            // Only the hub itself sees the token, whatever a redirect or a link names.
            if let Some(token) = &self.token
                && url.origin() == self.endpoint.origin()
            {
                request = request.bearer_auth(token);
            }
            let response =
                self.runtime.block_on(async { request.send().await }).map_err(|cause| self.connection_error(cause))?;
            self.has_connected.set(true);
            let status = response.status();
            if range.is_some() && status == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok(Some(response));
            }
            if !status.is_success() && !status.is_redirection() {
                return match self.status_error(&response) {
                    Some(error) => Err(error),
                    None => Ok(None),
                };
            }
            if stops_at(response.headers()) || status.is_success() {
                return Ok(Some(response));
            }
            let location =
                header_text(response.headers(), LOCATION.as_str()).and_then(|location| url.join(location).ok());
            url = location.ok_or_else(|| self.malformed(&format!("answers {status} with no address to go to")))?;
        }
        Err(self.malformed(&format!("redirects more than {MAX_REDIRECTS} times")).into())
    }

    /// Classifies a request that got no response. A hub that has never accepted a connection is not tried again, so
    /// that a machine with no network fails at once.
    fn connection_error(&self, cause: reqwest::Error) -> AttemptError {
        if !cause.is_connect() || self.has_connected.get() {
            return AttemptError::transient(root_cause(cause));
        }
        let message = format!(
            "{}: is not a folder, and the hub at {} cannot be reached: {}; check the network and HF_ENDPOINT",
            self.repo,
            self.endpoint.origin().ascii_serialization(),
            root_cause(cause)
        );
        Error::failed(Reason::HubUnreachable, message).into()
    }

    /// Classifies a response with an error status. Returns `None` if it may only mean that there is no such file.
    fn status_error(&self, response: &Response) -> Option<AttemptError> {
        let status = response.status();
        let cause = format!("the hub answered {status}");
        let is_transient =
            status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        if is_transient {
            return Some(AttemptError::Transient { cause, retry_after: retry_after(status, response.headers()) });
        }
        let error = match (status, header_text(response.headers(), "x-error-code")) {
            (StatusCode::NOT_FOUND, None | Some("EntryNotFound")) => return None,
            (StatusCode::NOT_FOUND, Some(_)) => self.not_found(),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                let message = format!(
                    "{repo}: is not a folder, and the hub refused it ({status}); check the name. If it is gated, accept \
                     its licence at {}/{repo}. If it is gated or private, set HF_TOKEN to a token that may read it",
                    self.endpoint.origin().ascii_serialization(),
                    repo = self.repo,
                );
                Error::invalid(Reason::NotFound, message)
            }
            _ => self.failed("a request", &cause),
        };
        Some(error.into())
    }

    /// Returns the error for a repository or a revision that the hub does not have.
    pub fn not_found(&self) -> Error {
        let message = format!("{}: is not a folder, and the hub has no such model, dataset or revision", self.repo);
        Error::invalid(Reason::NotFound, message)
    }

    /// Returns the error for a download that failed at `subject`, and that a later run may complete.
    pub fn failed(&self, subject: &str, cause: &str) -> Error {
        let message = format!(
            "{}: the download from the hub failed at {subject}: {cause}. Run again later; the download goes on from \
             where it stopped",
            self.repo
        );
        Error::failed(Reason::Hub, message)
    }

    /// Returns the error for a response that a real hub would not give. `fault` follows the words "the hub".
    pub fn malformed(&self, fault: &str) -> Error {
        let message = format!("{}: the hub {fault}; check that HF_ENDPOINT names a hub or its mirror", self.repo);
        Error::failed(Reason::Hub, message)
    }

    fn api_url(&self, route: &str, revision: &str) -> Url {
        let repo = ["api", self.repo.kind.plural()].into_iter().chain(self.repo.name.split('/'));
        self.url(repo.chain([route, revision]))
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        let prefix: &[&str] = match self.repo.kind {
            RepoKind::Model => &[],
            RepoKind::Dataset => &["datasets"],
        };
        let repo = prefix.iter().copied().chain(self.repo.name.split('/'));
        self.url(repo.chain(["resolve", revision]).chain(file.split('/')))
    }

    /// Returns the endpoint's URL with `segments` appended. Each is percent-encoded, so `?`, `#` and spaces in a name
    /// are safe.
    fn url<'s>(&self, segments: impl Iterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
        url
    }
}

/// Returns the trimmed value of the header `name`, if it is there and is text.
pub fn header_text<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// Returns the URL in the header `Link: <url>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let link = header_text(headers, LINK.as_str())?.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0)
}

/// Reads `Retry-After`, as seconds or as a date, or else the hub's own `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let seconds = |value: &str| value.parse().ok().map(Duration::from_secs);
    let until_date = |value: &str| {
        Some(httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
    };
    if let Some(value) = header_text(headers, RETRY_AFTER.as_str()) {
        return seconds(value).or_else(|| until_date(value));
    }
    if status != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let limit = header_text(headers, "ratelimit")?;
    limit.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?))
}

/// Describes an error by its innermost cause, which says the most. The URL is left out, since a signed one is a secret.
fn root_cause(cause: reqwest::Error) -> String {
    if cause.is_timeout() {
        return "the hub stopped answering".to_owned();
    }
    let cause = cause.without_url();
    let root = std::iter::successors(cause.source(), |cause| (*cause).source()).last();
    root.map_or_else(|| cause.to_string(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_for(status: u16, name: &'static str, value: &str) -> Option<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.parse().unwrap());
        retry_after(StatusCode::from_u16(status).unwrap(), &headers).map(|wait| wait.as_secs())
    }

    #[test]
    fn the_wait_is_read_in_each_form_that_the_hub_uses() {
        assert_eq!(wait_for(429, "retry-after", "17"), Some(17));
        assert_eq!(wait_for(503, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        assert!(wait_for(503, "retry-after", "Fri, 31 Dec 9999 23:59:59 GMT") > Some(1 << 30));
        assert_eq!(wait_for(429, "retry-after", "soon"), None);
        assert_eq!(wait_for(429, "ratelimit", "\"resolvers\";r=0;t=55"), Some(55));
        assert_eq!(wait_for(503, "ratelimit", "\"resolvers\";r=2999;t=55"), None);
    }
}
