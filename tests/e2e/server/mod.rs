//! Tests of `fthost serve` and its client. This file holds their harness: a server process, and users who call it.

mod access;
mod crowd;
mod files;
mod full_disk;
mod jobs;
mod limits;
mod restarts;
mod tmpfs;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::guest::WASM;
use crate::processes::{eventually, signal};
use crate::workdir::{Answer, Workdir};

/// Flags for `serve` that give it room for four of the tiny model's runs.
const SMALL: &str = "--device cpu --memory 320MiB";
/// A tenant's cap, with room for two of the tiny model's runs.
const HALF: &str = "--memory 160MiB";

/// A running `fthost serve`, with its state in `../state`. Dropping it kills the process.
struct Server<'a> {
    work: &'a Workdir,
    process: Child,
    url: String,
}

/// Adds a tenant with the limits in `caps`, and returns its token.
fn add_tenant(work: &Workdir, name: &str, caps: &str) -> String {
    let added = work.fthost(&format!("tenant add {name} --state ../state {caps}")).output().unwrap();
    assert!(added.status.success(), "{added:?}");
    String::from_utf8(added.stdout).unwrap().strip_suffix('\n').unwrap().to_owned()
}

impl<'a> Server<'a> {
    /// Starts the server and waits until it listens, on a free loopback port unless `flags` has `--listen`.
    fn start(work: &'a Workdir, flags: &str) -> Self {
        let log = File::options().create(true).append(true).open(work.path("../server.log")).unwrap();
        let listen = if flags.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
        let mut command =
            work.fthost(&format!("serve --state ../state --threads 1 --guest-memory 64MiB {listen} {flags}"));
        let mut process = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line
            .trim()
            .strip_prefix("listening on ")
            .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&work.read("../server.log"))));
        Self { work, url: url.to_owned(), process }
    }

    /// Adds a tenant, and uploads the model, the adapter and the data to its persistent folder.
    fn tenant(&self, name: &str, caps: &str) -> User<'a> {
        let user = self.user(&add_tenant(self.work, name, caps));
        for folder in ["model", "adapter", "data"] {
            user.ask(&format!("push {folder}")).ok();
        }
        user
    }

    /// Returns a client that sends `token`, or no token if it is empty.
    fn user(&self, token: &str) -> User<'a> {
        User { work: self.work, url: self.url.clone(), token: token.to_owned() }
    }

    /// Signals the server, waits for it to end, and returns its exit code.
    fn stop(mut self, stop_signal: Signal) -> Option<i32> {
        signal(self.process.id(), stop_signal);
        self.process.wait().unwrap().code()
    }

    /// Returns the sum of all series of a Prometheus metric.
    fn metric(&self, name: &str) -> u64 {
        let text = self.user("").http("GET /metrics", "", b"").1;
        let series: Vec<u64> = text
            .lines()
            .filter(|line| line.starts_with(name))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!series.is_empty(), "{text}");
        series.into_iter().sum()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A client of the server, which calls it through the `fthost` binary or through plain HTTP.
#[derive(Clone)]
struct User<'a> {
    work: &'a Workdir,
    url: String,
    token: String,
}

impl User<'_> {
    fn fthost(&self, arguments: &str) -> Command {
        let mut command = self.work.command(env!("CARGO_BIN_EXE_fthost"));
        command.env("FTHOST_SERVER", &self.url).env("FTHOST_TOKEN", &self.token).args(arguments.split_whitespace());
        command
    }

    fn ask(&self, arguments: &str) -> Answer {
        Answer::of(self.fthost(arguments).arg("--json"))
    }

    /// Prepares the command that submits the test guest, which will carry out `requests`.
    fn guest(&self, flags: &str, requests: Value) -> Command {
        let mut command = self.fthost(&format!("submit {} {flags} --", *WASM));
        command.args(requests.as_array().unwrap().iter().map(Value::to_string));
        command
    }

    /// Submits the test guest, and returns the job's id.
    #[track_caller]
    fn submit_guest(&self, flags: &str, requests: Value) -> u64 {
        Answer::of(&mut self.guest(flags, requests)).ok().as_u64().unwrap()
    }

    /// Submits a guest that holds its budget and does nothing, and returns the job's id.
    #[track_caller]
    fn submit_idle_guest(&self, flags: &str) -> u64 {
        self.submit_guest(flags, json!([["sleep"]]))
    }

    /// Submits `train.yaml`, and returns the job's id.
    #[track_caller]
    fn submit_config(&self, arguments: &str) -> u64 {
        self.ask(&format!("submit train.yaml {arguments}")).ok()["id"].as_u64().unwrap()
    }

    /// Sends the head of an HTTP request, and leaves it to the caller to send a body of `length` bytes.
    fn connect(&self, request: &str, headers: &str, length: usize) -> TcpStream {
        let mut socket = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        let token =
            if self.token.is_empty() { String::new() } else { format!("Authorization: Bearer {}\r\n", self.token) };
        write!(socket, "{request} HTTP/1.0\r\n{token}{headers}Content-Length: {length}\r\n\r\n").unwrap();
        socket
    }

    /// Sends `request`, which is a method and a path, and returns the status and the whole response.
    fn http(&self, request: &str, headers: &str, body: &[u8]) -> (u16, String) {
        let mut socket = self.connect(request, headers, body.len());
        socket.write_all(body).unwrap();
        read_response(socket)
    }

    /// Checks that a GET of `path` succeeds, and returns its JSON body.
    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let (status, text) = self.http(&format!("GET {path}"), "", b"");
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    fn job(&self, id: u64) -> Value {
        self.get(&format!("/v1/jobs/{id}"))
    }

    /// Polls a job until `condition` holds for it, and returns the job.
    #[track_caller]
    fn wait_until(&self, id: u64, condition: impl Fn(&Value) -> bool) -> Value {
        eventually("the job gets there", || condition(&self.job(id)));
        self.job(id)
    }

    /// Waits for a job to end, and returns the job.
    #[track_caller]
    fn ended(&self, id: u64) -> Value {
        self.wait_until(id, |job| job["finished_at"].is_f64())
    }

    /// Downloads one of the tenant's files, and returns its contents.
    #[track_caller]
    fn pulled(&self, path: &str) -> Vec<u8> {
        self.ask(&format!("pull {path} ../pulled-{} --force", self.token)).ok();
        self.work.read(&format!("../pulled-{}", self.token))
    }
}

/// Reads until the server hangs up. Returns the status, or 0 if there is none, and the whole response.
fn read_response(mut socket: TcpStream) -> (u16, String) {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    let text = String::from_utf8_lossy(&bytes).into_owned();
    (text.split(' ').nth(1).map_or(0, |status| status.parse().unwrap()), text)
}

/// Returns the process id and the job id of every process of a job, workers included. A process is recognized by its
/// working directory.
fn job_processes(work: &Workdir) -> Vec<(u32, u64)> {
    let tenants = work.path("../state").canonicalize().unwrap().join("tenants");
    let of_job = |entry: std::fs::DirEntry| {
        let folder = std::fs::read_link(entry.path().join("cwd")).ok().filter(|folder| folder.starts_with(&tenants))?;
        Some((entry.file_name().to_str()?.parse().ok()?, folder.file_name()?.to_str()?.parse().ok()?))
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(of_job).collect()
}

fn is_worker(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == b"fthost\0worker\0")
}
