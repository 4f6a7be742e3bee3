//! A trainer's `log`, which gives the guest's own metrics and texts to the logger.

use std::time::{Duration, Instant};

use fthost_config::OutputSettings;
use fthost_files::{Files, OutputDir};
use fthost_protocol::{Event, GuestLogEntry, LoggedText};
use fthost_types::Result;

use super::Trainer;
use crate::metrics::{LogFormat, MAX_PLOTS, MetricsLogger, MetricsRecord};

/// A trainer has no known end, so its plots are drawn again this often.
const PLOT_INTERVAL: Duration = Duration::from_secs(10);
/// The progress display shows this many characters of a text.
const EXCERPT_CHARS: usize = 60;

/// Returns the beginning of a text, or of the first in a list.
fn excerpt(logged: &LoggedText) -> String {
    let texts = logged.as_slice();
    let first = texts.first().map_or("", String::as_str);
    let mut excerpt: String = first.chars().take(EXCERPT_CHARS).collect();
    if excerpt.len() < first.len() || texts.len() > 1 {
        excerpt.push('…');
    }
    excerpt
}

pub struct TrainerLog {
    /// `output_dir`, which stays locked while the log is open.
    pub output: OutputDir,
    logger: MetricsLogger,
    opened: Instant,
    last_plotted: Option<Instant>,
}

impl TrainerLog {
    /// An earlier log file is added to, unless the config says to overwrite it.
    fn open(files: &Files, settings: &OutputSettings) -> Result<Self> {
        let output = OutputDir::create(files, &settings.dir).map_err(|error| error.at("output_dir"))?;
        let mut logger = MetricsLogger::new(settings, LogFormat::Trainer);
        if settings.overwrite {
            logger.start_log_file(&output, std::iter::empty())?;
        } else {
            logger.continue_log_file(&output)?;
        }
        logger.start_tensorboard(files, settings)?;
        Ok(Self { output, logger, opened: Instant::now(), last_plotted: None })
    }

    fn publish_plots(&mut self) -> Result<()> {
        let staging = self.output.stage(None)?;
        self.logger.write_plots(&staging)?;
        self.last_plotted = Some(Instant::now());
        staging.publish()
    }
}

impl Trainer<'_> {
    /// The entry belongs to the trainer's current step, unless it has a `step` of its own.
    pub(super) fn log(&mut self, GuestLogEntry { mut metrics, texts }: GuestLogEntry) -> Result<()> {
        let worker = self.context.worker;
        let step = metrics.remove("step").map_or(self.step, |step| step as u64);
        let log = match &mut self.log {
            Some(log) => log,
            unopened => unopened.insert(TrainerLog::open(&worker.files, &self.config.settings.output)?),
        };
        let record = MetricsRecord { step, epoch: None, seconds: log.opened.elapsed().as_secs_f64(), metrics };
        log.logger.log_with_texts(&record, &texts)?;
        let plots_are_due = log.last_plotted.is_none_or(|plotted| plotted.elapsed() >= PLOT_INTERVAL);
        if plots_are_due && log.logger.has_unplotted_metrics() {
            worker.outbox().notice(format!("only the first {MAX_PLOTS} logged keys are plotted"));
        }
        let excerpts = texts.iter().map(|(name, text)| (name.clone(), excerpt(text))).collect();
        worker.outbox().event(Event::Metrics { step, metrics: record.metrics, excerpts });
        if plots_are_due {
            worker.link.uninterrupted(|| log.publish_plots())?;
        }
        Ok(())
    }

    /// Brings the plots up to date, and unlocks `output_dir`.
    pub(super) fn close_log(&mut self) -> Result<()> {
        match self.log.take() {
            Some(mut log) => self.context.worker.link.uninterrupted(|| log.publish_plots()),
            None => Ok(()),
        }
    }
}
