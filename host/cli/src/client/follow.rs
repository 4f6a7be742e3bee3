//! Relays a job's output.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use fthost_server::api::{Job, Stream};
use fthost_types::{Error, Reason, Result};
use reqwest::Method;

use super::Client;
use crate::display::{harmless, to_stderr};

/// How long a server may be away, as for a restart.
const PATIENCE: Duration = Duration::from_secs(600);
const QUICKEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_millis(500);

struct Log {
    stream: Stream,
    offset: u64,
    /// Whether its bytes go out as they are. Otherwise control characters are spelled out.
    is_raw: bool,
    /// The start of a character whose end is still to come.
    held: Vec<u8>,
}

pub struct Follower<'a> {
    client: &'a Client,
    id: u64,
    logs: [Log; 2],
}

impl Log {
    fn show(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.held.extend(bytes);
        let mut shown = std::mem::take(&mut self.held);
        if !self.is_raw {
            self.held =
                shown.split_off(shown.len() - shown.utf8_chunks().last().map_or(0, |last| last.invalid().len()));
            shown =
                String::from_utf8_lossy(&shown).split('\t').map(harmless).collect::<Vec<_>>().join("\t").into_bytes();
        }
        let out: &mut dyn Write = if self.stream == Stream::Stdout { &mut io::stdout() } else { &mut io::stderr() };
        out.write_all(&shown).and_then(|()| out.flush())
    }
}

impl<'a> Follower<'a> {
    /// `raw` is for standard error and standard output.
    pub fn new(client: &'a Client, id: u64, raw: [bool; 2]) -> Self {
        let log = |stream, is_raw| Log { stream, offset: 0, is_raw, held: Vec::new() };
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
                let figure = |name| {
                    response.headers().get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok()).unwrap_or(0)
                };
                let next = figure("fthost-offset");
                let size = figure("fthost-size");
                let bytes = response.bytes().await.map_err(|cause| client.lost(&cause))?;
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

    pub async fn until_the_end(&mut self) -> Result<Job> {
        let mut pause = QUICKEST;
        let mut told = None;
        let mut away_since = None;
        loop {
            let news = match self.catch_up().await {
                Ok(job) if job.state.is_final() => return Ok(job),
                Ok(job) => {
                    away_since = None;
                    job.waiting.map(|why| format!("job {} waits: {why}", job.id))
                }
                Err(error)
                    if error.reason == Reason::Unreachable
                        && away_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    Some("the server does not answer; trying again".to_owned())
                }
                Err(error) => return Err(error),
            };
            if news != told {
                news.iter().for_each(|line| to_stderr(line));
                told = news;
            }
            tokio::time::sleep(pause).await;
            pause = SLOWEST.min(pause * 5 / 4);
        }
    }
}
