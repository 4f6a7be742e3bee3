//! A run's log entries, and the files that are made from them. They grow on disk, so a long
//! run's history costs no memory.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};

use fthost_config::OutputSettings;
use fthost_files::{Files, InputFile, OutputDir, Staging};
use fthost_protocol::LogEntry;
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::plot::Curve;
use super::tensorboard::Events;

/// The entries as a checkpoint holds them.
pub const HISTORY: &str = "history.jsonl";
pub const PLOTS: [&str; 2] = ["training_loss.png", "training_eval_loss.png"];
pub const LOG: &str = "trainer_log.jsonl";
const STATE: &str = "trainer_state.json";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Record {
    pub entry: LogEntry,
    /// Since the run began.
    pub seconds: f64,
}

pub struct Journal {
    /// Unlinked, with a record on each line.
    history: File,
    total_steps: u64,
    /// The log in `output_dir` for people to follow, and its place for messages.
    live: Option<(File, String)>,
    events: Option<Events>,
}

fn unlinked_error(cause: io::Error) -> Error {
    Error::io(format_args!("the run's log in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
}

/// H:MM:SS
pub fn clock(seconds: f64) -> String {
    let whole = seconds as u64;
    format!("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60)
}

fn records(file: &File) -> impl Iterator<Item = serde_json::Result<Record>> {
    serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter()
}

impl Journal {
    pub fn new(total_steps: u64) -> Result<Self> {
        Ok(Self { history: tempfile::tempfile().map_err(unlinked_error)?, total_steps, live: None, events: None })
    }

    /// Takes in a checkpoint's history, and lets `hear` see each entry.
    pub fn replay(&mut self, earlier: &InputFile, mut hear: impl FnMut(LogEntry)) -> Result<()> {
        records(&earlier.file).try_for_each(|record| {
            let record =
                record.map_err(|cause| Error::invalid(Reason::BadCheckpoint, format!("{}: {cause}", earlier.name)))?;
            hear(record.entry);
            self.record(record)
        })
    }

    fn each(&self, mut visit: impl FnMut(Record) -> io::Result<()>) -> io::Result<()> {
        (&self.history).rewind()?;
        records(&self.history).try_for_each(|record| visit(record?))
    }

    fn progress(&self, step: u64, epoch: f64, seconds: f64) -> Value {
        json!({
            "current_steps": step,
            "total_steps": self.total_steps,
            "epoch": epoch,
            "percentage": (1e4 * step as f64 / self.total_steps as f64).round() / 100.0,
            "elapsed_time": clock(seconds),
            "remaining_time": clock(seconds / step.max(1) as f64 * self.total_steps.saturating_sub(step) as f64),
        })
    }

    /// As LLaMA-Factory logs it.
    fn write_line(&self, Record { entry, seconds }: Record, mut out: impl Write) -> io::Result<()> {
        let (step, epoch, figures) = match entry {
            LogEntry::Train(entry) => {
                (entry.step, entry.epoch, vec![("loss", entry.loss), ("lr", entry.learning_rate)])
            }
            LogEntry::Eval(entry) => (entry.step, entry.epoch, vec![("eval_loss", entry.eval_loss)]),
        };
        let mut line = self.progress(step, epoch, seconds);
        figures.into_iter().for_each(|(key, figure)| line[key] = figure.into());
        out.write_all(format!("{line}\n").as_bytes())
    }

    /// From now on the log grows in `output`, in place of any that is there.
    pub fn show(&mut self, output: &OutputDir) -> Result<()> {
        if self.live.is_none() {
            let file = output.start_file(LOG)?;
            let place = output.place(LOG);
            self.each(|record| self.write_line(record, &file)).map_err(|cause| Error::io(&place, &cause))?;
            self.live = Some((file, place));
        }
        Ok(())
    }

    /// From now on the entries also go to TensorBoard, if the config says so.
    pub fn report(&mut self, files: &Files, settings: &OutputSettings) -> Result<()> {
        if let Some(folder) = &settings.tensorboard {
            let events = Events::create(files, folder)?;
            self.each(|record| events.write(record.entry)).map_err(|cause| Error::io(&events.place, &cause))?;
            self.events = Some(events);
        }
        Ok(())
    }

    pub fn record(&mut self, record: Record) -> Result<()> {
        self.history.write_all(format!("{}\n", json!(record)).as_bytes()).map_err(unlinked_error)?;
        if let Some((file, place)) = &self.live {
            self.write_line(record, file).map_err(|cause| Error::io(place, &cause))?;
        }
        self.events
            .iter()
            .try_for_each(|events| events.write(record.entry).map_err(|cause| Error::io(&events.place, &cause)))
    }

    pub fn stage_history(&self, staging: &Staging) -> Result<()> {
        staging.write(HISTORY, |out| self.each(|record| writeln!(out, "{}", json!(record))))
    }

    /// `state` is an object of all but the entries, which `summary` follows if there is one.
    pub fn stage_state(&self, staging: &Staging, state: &Value, summary: Option<&Value>) -> Result<()> {
        staging.write(STATE, |out| {
            let mut separator = "";
            write!(out, "{},\n  \"log_history\": [", format!("{state:#}").trim_end_matches(['}', '\n']))?;
            let mut add = |entry: &Value| write!(out, "{}\n    {entry}", std::mem::replace(&mut separator, ","));
            self.each(|record| add(&json!(record.entry)))?;
            summary.map_or(Ok(()), add)?;
            writeln!(out, "\n  ]\n}}")
        })
    }

    /// The whole log, with a closing line.
    pub fn stage_log(&self, staging: &Staging, step: u64, epoch: f64, seconds: f64) -> Result<()> {
        staging.write(LOG, |out| {
            self.each(|record| self.write_line(record, &mut *out))?;
            writeln!(out, "{}", self.progress(step, epoch, seconds))
        })
    }

    /// Returns the names of the plots that had any points.
    pub fn stage_plots(&self, staging: &Staging) -> Result<Vec<&'static str>> {
        let mut curves = ["loss", "eval_loss"].map(Curve::new);
        let add = |record: Record| {
            match record.entry {
                LogEntry::Train(entry) => curves[0].add(entry.step, entry.loss),
                LogEntry::Eval(entry) => curves[1].add(entry.step, entry.eval_loss),
            }
            Ok(())
        };
        self.each(add).map_err(unlinked_error)?;
        let drawn = PLOTS.into_iter().zip(curves).filter(|(_, curve)| !curve.is_empty());
        drawn.map(|(name, curve)| staging.write(name, |out| curve.write_png(out)).map(|()| name)).collect()
    }
}
