//! The keys for where a run's results go, and for how its metrics are logged.

use std::path::{Path, PathBuf};

use fthost_types::Result;
use serde_json::Value;

use super::interval::Interval;
use crate::fields::Fields;

/// The default of `logging_steps`.
const DEFAULT_INTERVAL: Interval = Interval::Steps(500);

/// Where a run writes its results, and how it logs its metrics.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputSettings {
    /// The folder for the adapter, the checkpoints and the logs (`output_dir`, default `trainer_output`).
    pub dir: PathBuf,
    /// Whether earlier results in that folder may be replaced (`overwrite_output_dir`).
    pub overwrite: bool,
    /// How often the training loss is logged (`logging_strategy` and `logging_steps`, default every 500 steps).
    pub logging: Interval,
    /// Whether the first step is logged as well (`logging_first_step`).
    pub log_first_step: bool,
    /// Whether loss curves are drawn (`plot_loss`). If the key is absent, a guest's trainer draws them and fthost's own
    /// loop does not.
    pub plot_loss: Option<bool>,
    /// The folder for TensorBoard's event files (`logging_dir`, default `runs` in `output_dir`). It is `None` unless
    /// `report_to` asks for TensorBoard.
    pub tensorboard: Option<PathBuf>,
}

impl OutputSettings {
    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let every = Interval::read(fields, "logging_steps")?.unwrap_or(DEFAULT_INTERVAL);
        let strategies = [("steps", every), ("epoch", Interval::Epoch), ("no", Interval::Never)];
        let dir = PathBuf::from(fields.name("output_dir")?.unwrap_or_else(|| "trainer_output".to_owned()));
        let tensorboard = read_tensorboard_dir(fields, &dir, notices)?;
        Ok(Self {
            dir,
            overwrite: fields.flag("overwrite_output_dir")?,
            logging: fields.choice("logging_strategy", &strategies)?.unwrap_or(every),
            log_first_step: fields.flag("logging_first_step")?,
            plot_loss: fields.switch("plot_loss")?,
            tensorboard,
        })
    }
}

/// Reads `report_to` and `logging_dir`. Returns the folder for TensorBoard's event files, if any are to be written.
fn read_tensorboard_dir(fields: &mut Fields, output_dir: &Path, notices: &mut Vec<String>) -> Result<Option<PathBuf>> {
    // An empty `report_to` means no tracker, but `Fields::names` would refuse it.
    if fields.0.get("report_to").is_some_and(|value| *value == "" || *value == Value::Array(Vec::new())) {
        fields.0.remove("report_to");
    }
    let mut wants_tensorboard = false;
    let mut other_trackers = Vec::new();
    for tracker in fields.names("report_to")?.unwrap_or_default() {
        if tracker == "tensorboard" || tracker == "all" {
            wants_tensorboard = true;
        } else if !tracker.eq_ignore_ascii_case("none") {
            other_trackers.push(tracker);
        }
    }
    if !other_trackers.is_empty() {
        notices.push(format!("report_to: {} ignored: only tensorboard is written", other_trackers.join(", ")));
    }

    let logging_dir = fields.name("logging_dir")?;
    if !wants_tensorboard {
        if logging_dir.is_some() {
            notices.push("logging_dir ignored: it needs `report_to: tensorboard`".to_owned());
        }
        return Ok(None);
    }
    Ok(Some(logging_dir.map_or_else(|| output_dir.join("runs"), PathBuf::from)))
}
