//! Reports the progress of one file. Each report also tells the broker that the worker has not stalled.

use std::time::{Duration, Instant};

use fthost_protocol::Event;
use fthost_types::Bytes;

use crate::reporter::Reporter;

const REPORT_EVERY: Duration = Duration::from_millis(200);

/// Sends the progress events for one file.
pub struct FileProgress<'a> {
    reporter: &'a dyn Reporter,
    /// The text that the progress display shows for the file.
    label: String,
    total: Bytes,
    last_report: Instant,
}

impl<'a> FileProgress<'a> {
    /// `total` is the size of the download, or zero for work that downloads nothing.
    pub fn new(reporter: &'a dyn Reporter, label: String, total: Bytes) -> Self {
        Self { reporter, label, total, last_report: Instant::now() }
    }

    /// Reports now that `done` of the file has arrived.
    pub fn report(&mut self, done: Bytes) {
        self.last_report = Instant::now();
        self.reporter.event(Event::Download { file: self.label.clone(), done, total: self.total });
    }

    /// Reports as [`Self::report`] does, unless the last report was less than [`REPORT_EVERY`] ago.
    pub fn report_if_due(&mut self, done: Bytes) {
        if self.last_report.elapsed() >= REPORT_EVERY {
            self.report(done);
        }
    }
}
