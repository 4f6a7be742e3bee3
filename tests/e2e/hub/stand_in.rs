//! A stand-in for the hub on the loopback address, which a test can make fail in many ways.
//!
//! Like the real hub, it redirects weights to a storage host, which here is a second port.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The only commit of every repository, to which `main` points.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The most files that a repository's description names, and the size of each page of its tree.
const PAGE: usize = 1001;

/// The files of a repository, by path.
pub type Contents = BTreeMap<String, Vec<u8>>;

/// A request that the stand-in received.
#[derive(Clone, Debug)]
pub struct Request {
    /// The request's index, counted from zero since the last call to `take_requests`.
    pub number: usize,
    pub method: String,
    pub path: String,
    /// The first byte that a `Range` header asks for.
    pub range_start: Option<usize>,
    pub authorization: Option<String>,
    /// Whether the request came to the storage host rather than to the hub.
    pub is_to_storage: bool,
}

impl Request {
    /// Whether the answer to this request has the contents of `file`.
    pub fn downloads(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(&format!("/{file}")) && self.is_to_storage == is_in_lfs(file)
    }
}

/// A way in which the stand-in mishandles one request.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Answers with this status and an error's JSON. It asks for no wait before a retry.
    Status(u16),
    /// Answers 429, and asks for a wait of this many seconds.
    RetryAfter(u64),
    /// Closes the connection halfway through the body, or before the headers if there is no body.
    Cut,
    /// Stops sending at the point where `Cut` closes the connection, and waits for the client to hang up.
    Stall,
    /// Changes one byte of the body.
    FlipByte,
    /// Sends the first half of the body as if it were all.
    ShortBody,
    /// Sends the body twice, with no Content-Length.
    LongBody,
    /// Sends the whole file although the request asks for a range.
    IgnoreRange,
    /// Claims that a file in LFS has this size.
    ClaimSize(u64),
    /// Gives this ETag in place of the hash.
    Etag(&'static str),
}

/// Chooses the fault, if any, for each request.
type Faults = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    /// The files of each repository, under `owner/name` or `datasets/owner/name`.
    repos: BTreeMap<String, Contents>,
    /// The `cardData` in every repository's description.
    dataset_card: Value,
    faults: Option<Faults>,
    requests: Vec<Request>,
}

/// A test's handle on the mock hub. `address` is the value for `HF_ENDPOINT`.
pub struct StandIn {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl StandIn {
    pub fn start() -> Self {
        let hub_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let storage_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", hub_listener.local_addr().unwrap());
        let storage = format!("http://{}", storage_listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        for (listener, is_storage) in [(hub_listener, false), (storage_listener, true)] {
            let host = Host { state: Arc::clone(&state), storage: storage.clone(), is_storage };
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let host = host.clone();
                    // A client may hang up at any point.
                    std::thread::spawn(move || host.serve(stream).ok());
                }
            });
        }
        Self { address, state }
    }

    /// Creates a repository, or replaces all of its files.
    pub fn publish(&self, repo: &str, files: Contents) {
        self.state.lock().unwrap().repos.insert(repo.to_owned(), files);
    }

    pub fn set_dataset_card(&self, dataset_card: Value) {
        self.state.lock().unwrap().dataset_card = dataset_card;
    }

    /// Lets `faults` choose the fault for each later request.
    pub fn fail(&self, faults: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().unwrap().faults = Some(Box::new(faults));
    }

    /// Fails the first `count` downloads of `file`.
    pub fn fail_downloads(&self, file: &'static str, count: usize, fault: Fault) {
        let mut faults = std::iter::repeat_n(fault, count);
        self.fail(move |request| request.downloads(file).then(|| faults.next()).flatten());
    }

    /// Stops injecting faults.
    pub fn recover(&self) {
        self.state.lock().unwrap().faults = None;
    }

    /// Returns the requests so far, and forgets them.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// Takes the requests, and returns the byte at which each download of `file` asked to start.
    pub fn take_range_starts(&self, file: &str) -> Vec<usize> {
        let downloads = self.take_requests().into_iter().filter(|request| request.downloads(file));
        downloads.map(|request| request.range_start.unwrap_or(0)).collect()
    }
}

fn is_in_lfs(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".bin")
}

/// Returns a file's ETag as the hub computes it: SHA-256 for a file in LFS, and Git's blob hash for any other.
pub fn etag(file: &str, contents: &[u8]) -> String {
    if is_in_lfs(file) {
        return hex::encode(Sha256::digest(contents));
    }
    hex::encode(Sha1::new_with_prefix(format!("blob {}\0", contents.len())).chain_update(contents).finalize())
}

struct Response {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Response {
    fn json(status: u16, headers: Vec<String>, body: Value) -> Self {
        Self { status, headers, body: body.to_string().into() }
    }

    fn error(status: u16, header: &str) -> Self {
        Self::json(status, vec![header.to_owned()], json!({ "error": "the stand-in refuses" }))
    }
}

/// The handler of one of the two ports: the hub's or the storage host's.
#[derive(Clone)]
struct Host {
    state: Arc<Mutex<State>>,
    /// The address of the storage host.
    storage: String,
    is_storage: bool,
}

impl Host {
    /// Reads one request, records it, and answers it.
    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let words: Vec<_> = head.iter().take(1).flat_map(|line| line.split(' ')).collect();
        let [method, path, _] = words[..] else { return Ok(()) };

        let mut state = self.state.lock().unwrap();
        let request = Request {
            number: state.requests.len(),
            method: method.to_owned(),
            path: path.replace("%20", " ").replace("%23", "#"),
            range_start: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
            authorization: header("authorization: ").map(str::to_owned),
            is_to_storage: self.is_storage,
        };
        let fault = state.faults.as_mut().and_then(|faults| faults(&request));
        let response = match fault {
            Some(Fault::Status(status)) => Response::error(status, "Retry-After: 0"),
            Some(Fault::RetryAfter(seconds)) => Response::error(429, &format!("Retry-After: {seconds}")),
            _ if request.path.starts_with("/api/") => list(&state, &request.path),
            _ => self.resolve(&state, &request, fault),
        };
        state.requests.push(request);
        drop(state);
        send(&mut stream, method, response, fault)
    }

    /// Answers `/REPO/resolve/REVISION/FILE` with the file, or with a redirect to the storage host.
    fn resolve(&self, state: &State, request: &Request, fault: Option<Fault>) -> Response {
        let (repo, rest) = request.path[1..].split_once("/resolve/").unwrap();
        let (revision, file) = rest.split_once('/').unwrap();
        let Some(files) = state.repos.get(repo).filter(|_| ["main", COMMIT].contains(&revision)) else {
            return Response::error(404, "X-Error-Code: RepoNotFound");
        };
        let Some(contents) = files.get(file) else { return Response::error(404, "X-Error-Code: EntryNotFound") };
        let etag = if let Some(Fault::Etag(etag)) = fault { etag.to_owned() } else { etag(file, contents) };
        let mut headers = vec![format!("X-Repo-Commit: {COMMIT}")];
        if is_in_lfs(file) && !self.is_storage {
            let size = if let Some(Fault::ClaimSize(size)) = fault { size } else { contents.len() as u64 };
            headers.push(format!("X-Linked-Etag: \"{etag}\""));
            headers.push(format!("X-Linked-Size: {size}"));
            headers.push(format!("Location: {}{}", self.storage, request.path));
            return Response { status: 302, headers, body: b"Found".into() };
        }
        headers.push(format!("ETag: \"{etag}\""));
        match request.range_start.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) {
            Some(start) => {
                headers.push(format!("Content-Range: bytes {start}-{}/{}", contents.len() - 1, contents.len()));
                Response { status: 206, headers, body: contents[start..].into() }
            }
            None => Response { status: 200, headers, body: contents.clone() },
        }
    }
}

/// Answers `/api/KIND/OWNER/NAME/revision/REVISION`, and the pages of `/api/KIND/OWNER/NAME/tree/COMMIT`.
fn list(state: &State, path: &str) -> Response {
    let rest = path.trim_start_matches("/api/").trim_start_matches("models/");
    let (repo, revision) = rest.split_once("/revision/").or(rest.split_once("/tree/")).unwrap();
    let Some(files) = state.repos.get(repo).filter(|_| revision == "main" || revision.starts_with(COMMIT)) else {
        return Response::error(404, "X-Error-Code: RepoNotFound");
    };
    if rest.contains("/revision/") {
        let siblings: Vec<_> = files.keys().take(PAGE).map(|file| json!({ "rfilename": file })).collect();
        return Response::json(
            200,
            Vec::new(),
            json!({ "sha": COMMIT, "siblings": siblings, "cardData": state.dataset_card }),
        );
    }
    let start: usize = revision.split_once("&cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
    let page: Vec<_> =
        files.keys().skip(start).take(PAGE).map(|file| json!({ "type": "file", "path": file })).collect();
    let next = format!("Link: <{COMMIT}?recursive=true&cursor={}>; rel=\"next\"", start + PAGE);
    let headers = if start + PAGE < files.len() { vec![next] } else { Vec::new() };
    Response::json(200, headers, page.into())
}

/// Writes a response, and applies the faults that damage its body or its connection.
fn send(stream: &mut TcpStream, method: &str, response: Response, fault: Option<Fault>) -> io::Result<()> {
    let Response { status, mut headers, mut body } = response;
    let half = body.len() / 2;
    match fault {
        Some(Fault::FlipByte) => body[half] ^= 1,
        Some(Fault::ShortBody) => body.truncate(half),
        Some(Fault::LongBody) => body = body.repeat(2),
        _ => {}
    }
    if !matches!(fault, Some(Fault::LongBody)) {
        headers.push(format!("Content-Length: {}", body.len()));
    }
    let head = format!("HTTP/1.1 {status} \r\nConnection: close\r\n{}\r\n\r\n", headers.join("\r\n"));
    let body = if method == "GET" { &body[..] } else { &[] };
    if !matches!(fault, Some(Fault::Cut | Fault::Stall)) {
        return stream.write_all(&[head.as_bytes(), body].concat());
    }
    if method == "GET" && status < 300 {
        stream.write_all(&[head.as_bytes(), &body[..half]].concat())?;
    }
    if matches!(fault, Some(Fault::Stall)) {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
