//! Relays a job's stdout and stderr from the server to ours, by polling its logs.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use fthost_server::api::{Job, Stream};
use fthost_types::{Error, Reason, Result};
use reqwest::{Method, Response};

use super::Client;
use crate::display::{escape_control, to_stderr};

/// How long the server may be unreachable, as it is during a restart, before the follower gives up.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Which of a job's streams are relayed byte for byte. In the others, control characters are escaped.
pub struct RawStreams {
    pub stdout: bool,
    pub stderr: bool,
}

/// One of a job's two logs, and how far it has been relayed.
struct Log {
    stream: Stream,
    offset: u64,
    is_raw: bool,
    /// The first bytes of a UTF-8 character whose other bytes have not arrived yet.
    partial_character: Vec<u8>,
}

impl Log {
    fn new(stream: Stream, is_raw: bool) -> Self {
        Self { stream, offset: 0, is_raw, partial_character: Vec::new() }
    }

    /// Fetches and prints all that the log of job `job_id` has gained.
    async fn catch_up(&mut self, client: &Client, job_id: u64) -> Result<()> {
        loop {
            let request = client.request(Method::GET, &format!("jobs/{job_id}/logs/{}", self.stream.name()));
            let response = client.send(request.query(&[("offset", self.offset)])).await?;
            let next_offset = numeric_header(&response, "fthost-offset").unwrap_or(0);
            let log_size = numeric_header(&response, "fthost-size").unwrap_or(0);
            let bytes = response.bytes().await.map_err(|cause| client.connection_error(&cause))?;
            self.offset = next_offset;
            self.print(&bytes).map_err(|cause| match cause.kind() {
                io::ErrorKind::BrokenPipe => Error::failed(Reason::Unread, "nothing reads the output any more"),
                _ => Error::io(self.stream.name(), &cause),
            })?;
            if next_offset >= log_size {
                return Ok(());
            }
        }
    }

    fn print(&mut self, bytes: &[u8]) -> io::Result<()> {
        let out: &mut dyn Write = if self.stream == Stream::Stdout { &mut io::stdout() } else { &mut io::stderr() };
        if self.is_raw {
            out.write_all(bytes)?;
        } else {
            out.write_all(self.decode_and_escape(bytes).as_bytes())?;
        }
        out.flush()
    }

    /// Returns the text in `bytes`, with control characters other than tabs escaped. A character that is cut off at
    /// the end is kept for the next call.
    fn decode_and_escape(&mut self, bytes: &[u8]) -> String {
        let mut pending = std::mem::take(&mut self.partial_character);
        pending.extend(bytes);
        let incomplete_len = pending.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        self.partial_character = pending.split_off(pending.len() - incomplete_len);
        String::from_utf8_lossy(&pending).split('\t').map(escape_control).collect::<Vec<_>>().join("\t")
    }
}

fn numeric_header(response: &Response, name: &str) -> Option<u64> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}

/// Relays both logs of one job.
pub struct LogFollower<'a> {
    client: &'a Client,
    job_id: u64,
    stdout: Log,
    stderr: Log,
}

impl<'a> LogFollower<'a> {
    pub fn new(client: &'a Client, job_id: u64, raw: RawStreams) -> Self {
        let stdout = Log::new(Stream::Stdout, raw.stdout);
        let stderr = Log::new(Stream::Stderr, raw.stderr);
        Self { client, job_id, stdout, stderr }
    }

    pub fn has_shown_stdout(&self) -> bool {
        self.stdout.offset > 0
    }

    /// Prints what is new in the logs, and returns the job as it was before that. So if the returned job has ended,
    /// all its output has been printed.
    pub async fn catch_up(&mut self) -> Result<Job> {
        let job = self.client.job(self.job_id).await?;
        self.stderr.catch_up(self.client, self.job_id).await?;
        self.stdout.catch_up(self.client, self.job_id).await?;
        Ok(job)
    }

    /// Polls until the job has ended, and returns it. Meanwhile it says why the job waits, whenever that changes.
    pub async fn follow_until_ended(&mut self) -> Result<Job> {
        let mut poll_interval = MIN_POLL_INTERVAL;
        let mut last_status = None;
        let mut unreachable_since = None;
        loop {
            let status = match self.catch_up().await {
                Ok(job) if job.state.is_final() => return Ok(job),
                Ok(job) => {
                    unreachable_since = None;
                    job.waiting.map(|why| format!("job {} waits: {why}", job.id))
                }
                Err(error)
                    if error.reason == Reason::Unreachable
                        && unreachable_since.get_or_insert_with(Instant::now).elapsed() < RECONNECT_TIMEOUT =>
                {
                    Some("the server does not answer; trying again".to_owned())
                }
                Err(error) => return Err(error),
            };
            if status != last_status {
                if let Some(line) = &status {
                    to_stderr(line);
                }
                last_status = status;
            }
            tokio::time::sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 5 / 4);
        }
    }
}
