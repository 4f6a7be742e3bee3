//! The one logger of metrics, for runs and for guests' trainers. It writes each record to `trainer_log.jsonl`, to
//! TensorBoard and to the curves of `plot_loss`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

use fthost_config::OutputSettings;
use fthost_engine::Metrics;
use fthost_files::{Files, OutputDir, Staging};
use fthost_protocol::LoggedText;
use fthost_types::{Error, Result};
use serde_json::{Value, json};

use super::plot::Curve;
use super::tensorboard::EventFile;

const LOG_FILE: &str = "trainer_log.jsonl";
/// The most metrics of a guest's trainer that get a plot.
pub const MAX_PLOTS: usize = 16;
/// A run's `trainer_log.jsonl` has only these metrics, each under LLaMA-Factory's name for it.
const RUN_LOG_KEYS: [(&str, &str); 4] =
    [("loss", "loss"), ("learning_rate", "lr"), ("eval_loss", "eval_loss"), ("rewards/accuracies", "accuracy")];
/// The name of a run's plot has at most this many bytes of its metric's name, which may hold a dataset's whole path.
const MAX_PLOT_NAME_BYTES: usize = 200;

/// The texts that a guest logs, by name.
pub(super) type Texts = BTreeMap<String, LoggedText>;

pub struct MetricsRecord {
    pub step: u64,
    /// Only a run has epochs.
    pub epoch: Option<f64>,
    /// The time since the run or the trainer's log began.
    pub seconds: f64,
    pub metrics: Metrics,
}

#[derive(Clone, PartialEq)]
pub enum LogFormat {
    /// As LLaMA-Factory logs: a few of the metrics, and how much of the run is left. Only the `plotted` metrics get
    /// plots.
    Run { total_steps: u64, plotted: Vec<String> },
    /// Every metric that the guest gives is logged and plotted.
    Trainer,
}

/// An open file, with its path for messages.
struct LogFile {
    file: File,
    path: String,
}

pub struct MetricsLogger {
    format: LogFormat,
    log_file: Option<LogFile>,
    tensorboard: Option<EventFile>,
    /// The curves by the names of their files, or `None` if the config asks for no plots.
    curves: Option<BTreeMap<String, Curve>>,
    has_unplotted_metrics: bool,
}

impl LogFormat {
    /// Returns the name of the file with a metric's plot, if the metric gets one.
    fn plot_name(&self, metric: &str) -> Option<String> {
        let stem = match self {
            Self::Trainer => metric.replace(|letter: char| !letter.is_alphanumeric(), "_"),
            Self::Run { plotted, .. } if plotted.iter().any(|name| name == metric) => {
                let tail = metric.ceil_char_boundary(metric.len().saturating_sub(MAX_PLOT_NAME_BYTES));
                metric[tail..].replace(|letter: char| !letter.is_alphanumeric() && !"-.".contains(letter), "_")
            }
            Self::Run { .. } => return None,
        };
        Some(format!("training_{stem}.png"))
    }
}

/// Whether a run of some stage draws a plot into a file of this name.
pub(super) fn is_plot_of_run(name: &str) -> bool {
    let Some(stem) = name.strip_prefix("training_").and_then(|rest| rest.strip_suffix(".png")) else { return false };
    ["loss", "rewards_accuracies", "rewards_chosen"].contains(&stem) || stem.starts_with("eval_")
}

/// Formats a duration as H:MM:SS.
fn format_duration(seconds: f64) -> String {
    let whole = seconds as u64;
    format!("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60)
}

/// Returns `value` as JSON that cannot drive a terminal. JSON itself escapes only the control characters below 0x20.
fn without_controls(value: &Value) -> String {
    let mut escaped = String::new();
    for character in value.to_string().chars() {
        if character.is_control() {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

impl MetricsLogger {
    /// The new logger writes no file until one of its sinks is started.
    pub fn new(settings: &OutputSettings, format: LogFormat) -> Self {
        // A run plots if it is asked to, and a trainer unless it is asked not to.
        let plots = settings.plot_loss.unwrap_or(format == LogFormat::Trainer);
        Self {
            format,
            log_file: None,
            tensorboard: None,
            curves: plots.then(BTreeMap::new),
            has_unplotted_metrics: false,
        }
    }

    /// Starts TensorBoard's event file, if the config asks for one.
    pub fn start_tensorboard(&mut self, files: &Files, settings: &OutputSettings) -> Result<()> {
        if let Some(runs) = &settings.tensorboard {
            self.tensorboard = Some(EventFile::create(files, runs)?);
        }
        Ok(())
    }

    pub fn has_log_file(&self) -> bool {
        self.log_file.is_some()
    }

    pub fn has_plots(&self) -> bool {
        self.curves.is_some()
    }

    /// Whether the last record had a metric that got no plot, because there were [`MAX_PLOTS`] already.
    pub fn has_unplotted_metrics(&self) -> bool {
        self.has_unplotted_metrics
    }

    /// Starts a log file in `output`, in place of any that is there, and writes the `earlier` records to it.
    pub fn start_log_file(
        &mut self,
        output: &OutputDir,
        earlier: impl Iterator<Item = io::Result<MetricsRecord>>,
    ) -> Result<()> {
        let log_file = LogFile { file: output.create_file(LOG_FILE)?, path: output.display_path(LOG_FILE) };
        self.write_lines(earlier, &log_file.file).map_err(|cause| Error::io(&log_file.path, &cause))?;
        self.log_file = Some(log_file);
        Ok(())
    }

    /// Opens the log file in `output` to add to it.
    pub fn continue_log_file(&mut self, output: &OutputDir) -> Result<()> {
        self.log_file = Some(LogFile { file: output.append_file(LOG_FILE)?, path: output.display_path(LOG_FILE) });
        Ok(())
    }

    /// Writes `record` to every sink.
    pub fn log(&mut self, record: &MetricsRecord) -> Result<()> {
        self.log_with_texts(record, &Texts::new())
    }

    /// Works like [`Self::log`], and adds a guest's `texts` to the log file and to TensorBoard.
    pub fn log_with_texts(&mut self, record: &MetricsRecord, texts: &Texts) -> Result<()> {
        if let Some(LogFile { file, path }) = &self.log_file {
            self.write_line(record, texts, file).map_err(|cause| Error::io(path, &cause))?;
        }
        if let Some(tensorboard) = &self.tensorboard {
            tensorboard.write(record.step, &record.metrics, texts)?;
        }
        self.add_to_curves(record);
        Ok(())
    }

    /// Stages a whole log file that is made of `records`.
    pub fn write_log_file(
        &self,
        staging: &Staging,
        records: impl Iterator<Item = io::Result<MetricsRecord>>,
    ) -> Result<()> {
        staging.write(LOG_FILE, |out| self.write_lines(records, out))
    }

    /// Stages a plot of each curve, and returns the names of the files.
    pub fn write_plots(&self, staging: &Staging) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (name, curve) in self.curves.iter().flatten() {
            staging.write(name, |out| curve.write_png(out))?;
            names.push(name.clone());
        }
        Ok(names)
    }

    fn add_to_curves(&mut self, record: &MetricsRecord) {
        let Some(curves) = &mut self.curves else { return };
        self.has_unplotted_metrics = false;
        for (metric, value) in &record.metrics {
            let Some(name) = self.format.plot_name(metric) else { continue };
            // A run's config bounds its plots, but a guest may log any number of metrics.
            if self.format != LogFormat::Trainer || curves.len() < MAX_PLOTS || curves.contains_key(&name) {
                curves.entry(name).or_insert_with(|| Curve::new(metric)).add(record.step, *value);
            } else {
                self.has_unplotted_metrics = true;
            }
        }
    }

    fn write_lines(
        &self,
        records: impl Iterator<Item = io::Result<MetricsRecord>>,
        mut out: impl Write,
    ) -> io::Result<()> {
        for record in records {
            self.write_line(&record?, &Texts::new(), &mut out)?;
        }
        Ok(())
    }

    /// The line goes out in one write, so that someone who follows the file never reads half of it.
    fn write_line(&self, record: &MetricsRecord, texts: &Texts, mut out: impl Write) -> io::Result<()> {
        let mut line = match self.format {
            LogFormat::Run { total_steps, .. } => run_line(record, total_steps),
            LogFormat::Trainer => json!(record.metrics),
        };
        for (name, text) in texts {
            line[name] = json!(text);
        }
        line["current_steps"] = record.step.into();
        line["elapsed_time"] = format_duration(record.seconds).into();
        out.write_all(format!("{}\n", without_controls(&line)).as_bytes())
    }
}

fn run_line(record: &MetricsRecord, total_steps: u64) -> Value {
    let seconds_per_step = record.seconds / record.step.max(1) as f64;
    let mut line = json!({
        "total_steps": total_steps,
        "epoch": record.epoch,
        "percentage": (1e4 * record.step as f64 / total_steps as f64).round() / 100.0,
        "remaining_time": format_duration(seconds_per_step * total_steps.saturating_sub(record.step) as f64),
    });
    for (metric, key) in RUN_LOG_KEYS {
        if let Some(value) = record.metrics.get(metric) {
            line[key] = (*value).into();
        }
    }
    line
}
