//! The keys for saving checkpoints and for resuming from them.

use std::path::PathBuf;

use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use super::MAX_COUNT;
use super::interval::Interval;
use crate::fields::Fields;
use crate::value::{as_flag, as_text};

/// The default of `save_steps`.
const DEFAULT_INTERVAL: Interval = Interval::Steps(500);

/// Which checkpoint a run resumes from (`resume_from_checkpoint`).
#[derive(Clone, Debug, PartialEq)]
pub enum Resume {
    /// The key is absent. The run resumes from the newest checkpoint in `output_dir` if there is one, unless
    /// `overwrite_output_dir` is set.
    Auto,
    /// The key is `false`. The run starts at step 0.
    Never,
    /// The key is `true`. The run resumes from the newest checkpoint in `output_dir`, and fails if there is none.
    Newest,
    /// The key is a path. The run resumes from the checkpoint in that folder.
    From(PathBuf),
}

/// When a run saves checkpoints, what they hold, and which one it resumes from.
#[derive(Clone, Debug, PartialEq)]
pub struct SaveSettings {
    /// How often a checkpoint is saved (`save_strategy` and `save_steps`, default every 500 steps).
    pub every: Interval,
    /// Whether a checkpoint is saved at each new best evaluation (`save_strategy: best`). `every` is then `Never`.
    pub on_best: bool,
    /// The number of checkpoints to keep, beyond which the oldest are removed (`save_total_limit`). `None` keeps all.
    pub limit: Option<usize>,
    /// Whether checkpoints leave out the optimizer state (`save_only_model`).
    pub only_model: bool,
    /// The checkpoint to resume from (`resume_from_checkpoint`).
    pub resume: Resume,
    /// Whether a checkpoint is resumed even if the data now gives other tokens than it was trained on
    /// (`resume_with_changed_data`).
    pub resume_with_changed_data: bool,
}

/// The values of `save_strategy`.
#[derive(Clone, Copy, PartialEq)]
enum SaveStrategy {
    Every(Interval),
    Best,
}

impl Resume {
    fn from_value(value: &Value) -> Option<Self> {
        Some(match as_flag(value) {
            Some(true) => Self::Newest,
            Some(false) => Self::Never,
            None if *value == "" => Self::Auto,
            None => Self::From(as_text(value)?.into()),
        })
    }
}

impl SaveSettings {
    pub(super) fn read(fields: &mut Fields, eval_interval: Interval, notices: &mut Vec<String>) -> Result<Self> {
        let save_steps = Interval::read(fields, "save_steps")?;
        let by_steps = SaveStrategy::Every(save_steps.unwrap_or(DEFAULT_INTERVAL));
        let never = SaveStrategy::Every(Interval::Never);
        let strategies = [
            ("steps", by_steps),
            ("epoch", SaveStrategy::Every(Interval::Epoch)),
            ("no", never),
            ("best", SaveStrategy::Best),
        ];
        let strategy = fields.choice("save_strategy", &strategies)?.unwrap_or(by_steps);
        if strategy == SaveStrategy::Best && eval_interval == Interval::Never {
            let message = "`save_strategy: best` needs an eval_strategy of steps or epoch";
            return Err(Error::invalid(Reason::MissingKey, message));
        }
        if save_steps.is_some() && strategy != by_steps && strategy != never {
            notices.push("save_steps ignored: save_strategy is not steps".to_owned());
        }
        let every = match strategy {
            SaveStrategy::Every(interval) => interval,
            SaveStrategy::Best => Interval::Never,
        };
        let resume =
            fields.take("resume_from_checkpoint", "a checkpoint's folder, true or false", Resume::from_value)?;
        let limit: Option<i64> = fields.whole("save_total_limit", -1..=MAX_COUNT)?;
        Ok(Self {
            every,
            on_best: strategy == SaveStrategy::Best,
            limit: limit.filter(|limit| *limit > 0).map(|limit| limit as usize),
            only_model: fields.flag("save_only_model")?,
            resume: resume.unwrap_or(Resume::Auto),
            resume_with_changed_data: fields.flag("resume_with_changed_data")?,
        })
    }
}
