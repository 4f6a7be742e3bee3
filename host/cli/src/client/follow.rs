//! Relays a job's output.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use fthost_server::api::{Job, Stream};
use fthost_types::{Error, Reason, Result};
use reqwest::Method;

use super::Client;
use crate::display::{escape_control, to_stderr};

/// How long a server may be away, as for a restart.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

struct Log {
    stream: Stream,
    offset: u64,
    /// Whether its bytes go out as they are. Otherwise control characters are spelled out.
    is_raw: bool,
    /// The start of a character whose end is still to come.
    partial_character: Vec<u8>,
}

pub struct LogFollower<'a> {
    client: &'a Client,
    id: u64,
    logs: [Log; 2],
}

impl Log {
    fn show(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.partial_character.extend(bytes);
        let mut shown = std::mem::take(&mut self.partial_character);
        if !self.is_raw {
            self.partial_character =
                shown.split_off(shown.len() - shown.utf8_chunks().last().map_or(0, |last| last.invalid().len()));
            shown = String::from_utf8_lossy(&shown)
                .split('\t')
                .map(escape_control)
                .collect::<Vec<_>>()
                .join("\t")
                .into_bytes();
        }
        let out: &mut dyn Write = if self.stream == Stream::Stdout { &mut io::stdout() } else { &mut io::stderr() };
        out.write_all(&shown).and_then(|()| out.flush())
    }
}

impl<'a> LogFollower<'a> {
    /// `raw` is for standard error and standard output.
    pub fn new(client: &'a Client, id: u64, raw: [bool; 2]) -> Self {
        let log = |stream, is_raw| Log { stream, offset: 0, is_raw, partial_character: Vec::new() };
        Self { client, id, logs: [log(Stream::Stderr, raw[0]), log(Stream::Stdout, raw[1])] }
    }

    pub fn has_shown_stdout(&self) -> bool {
        self.logs.iter().any(|log| log.stream == Stream::Stdout && log.offset > 0)
    }

    /// Shows what is new. The job is as it was before that, so if it had ended, all has been shown.
    pub async fn catch_up(&mut self) -> Result<Job> {
        let client = self.client;
        let job = self.client.job(self.id).await?;
        for log in &mut self.logs {
            loop {
                let request = client.request(Method::GET, &format!("jobs/{}/logs/{}", self.id, log.stream.name()));
                let response = client.send(request.query(&[("offset", log.offset)])).await?;
                let numeric_header = |name| {
                    response.headers().get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok()).unwrap_or(0)
                };
                let next = numeric_header("fthost-offset");
                let size = numeric_header("fthost-size");
                let bytes = response.bytes().await.map_err(|cause| client.connection_error(&cause))?;
                log.offset = next;
                log.show(&bytes).map_err(|cause| match cause.kind() {
                    io::ErrorKind::BrokenPipe => Error::failed(Reason::Unread, "nothing reads the output any more"),
                    _ => Error::io(log.stream.name(), &cause),
                })?;
                if next >= size {
                    break;
                }
            }
        }
        Ok(job)
    }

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
                status.iter().for_each(|line| to_stderr(line));
                last_status = status;
            }
            tokio::time::sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 5 / 4);
        }
    }
}
