use std::path::PathBuf;

use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use super::MAX_COUNT;
use crate::fields::{Fields, as_flag, as_text};

const DEFAULT_INTERVAL: Interval = Interval::Steps(500);

/// How often something happens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Never,
    Epoch,
    Steps(u64),
    /// A share of all the steps.
    Ratio(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OutputSettings {
    pub dir: PathBuf,
    pub overwrite: bool,
    pub logging: Interval,
    pub log_first_step: bool,
    pub plot_loss: Option<bool>,
    /// The folder for TensorBoard's runs, if events are written.
    pub tensorboard: Option<PathBuf>,
}

/// `resume_from_checkpoint`
#[derive(Clone, Debug, PartialEq)]
pub enum Resume {
    /// From the newest checkpoint in `output_dir` if there is one, unless that is to be overwritten.
    ByItself,
    Never,
    Newest,
    From(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SaveSettings {
    pub every: Interval,
    /// `save_strategy: best`
    pub on_best: bool,
    pub limit: Option<usize>,
    pub only_model: bool,
    pub resume: Resume,
    /// Whether a checkpoint is resumed although its data gave other tokens.
    pub resume_with_changed_data: bool,
}

impl Interval {
    pub(super) fn read(fields: &mut Fields, key: &str) -> Result<Option<Self>> {
        let expected = "a whole number of steps, or a share of them between 0 and 1";
        Ok(fields.number(key, expected, |n| n >= 0.0 && (n < 1.0 || n.fract() == 0.0))?.map(|number| match number {
            0.0 => Self::Never,
            ratio @ ..1.0 => Self::Ratio(ratio),
            steps => Self::Steps(steps as u64),
        }))
    }
}

impl OutputSettings {
    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let every = Interval::read(fields, "logging_steps")?.unwrap_or(DEFAULT_INTERVAL);
        let strategies = [("steps", every), ("epoch", Interval::Epoch), ("no", Interval::Never)];
        let dir = PathBuf::from(fields.name("output_dir")?.unwrap_or_else(|| "trainer_output".to_owned()));

        fields.0.retain(|key, value| key != "report_to" || !(*value == "" || *value == Value::Array(Vec::new())));
        let (ours, others): (Vec<_>, Vec<_>) = (fields.names("report_to")?.into_iter().flatten())
            .filter(|name| !name.eq_ignore_ascii_case("none"))
            .partition(|name| name == "tensorboard" || name == "all");
        if !others.is_empty() {
            notices.push(format!("report_to: {} ignored: only tensorboard is written", others.join(", ")));
        }
        let logging_dir = fields.name("logging_dir")?;
        if logging_dir.is_some() && ours.is_empty() {
            notices.push("logging_dir ignored: it needs `report_to: tensorboard`".to_owned());
        }
        let runs = logging_dir.map_or_else(|| dir.join("runs"), PathBuf::from);
        Ok(Self {
            dir,
            overwrite: fields.flag("overwrite_output_dir")?,
            logging: fields.choice("logging_strategy", &strategies)?.unwrap_or(every),
            log_first_step: fields.flag("logging_first_step")?,
            plot_loss: fields.switch("plot_loss")?,
            tensorboard: (!ours.is_empty()).then_some(runs),
        })
    }
}

impl SaveSettings {
    pub(super) fn read(fields: &mut Fields, evaluation: Interval, notices: &mut Vec<String>) -> Result<Self> {
        let given = Interval::read(fields, "save_steps")?;
        let steps = given.unwrap_or(DEFAULT_INTERVAL);
        let strategies =
            [("steps", Some(steps)), ("epoch", Some(Interval::Epoch)), ("no", Some(Interval::Never)), ("best", None)];
        let every = fields.choice("save_strategy", &strategies)?.unwrap_or(Some(steps));
        if every.is_none() && evaluation == Interval::Never {
            return Err(Error::invalid(
                Reason::MissingKey,
                "`save_strategy: best` needs an eval_strategy of steps or epoch",
            ));
        }
        if given.is_some() && every != Some(steps) && every != Some(Interval::Never) {
            notices.push("save_steps ignored: save_strategy is not steps".to_owned());
        }
        let resume = fields.take("resume_from_checkpoint", "a checkpoint's folder, true or false", |value| {
            Some(match as_flag(value) {
                Some(true) => Resume::Newest,
                Some(false) => Resume::Never,
                None if *value == "" => Resume::ByItself,
                None => Resume::From(as_text(value)?.into()),
            })
        })?;
        let limit: Option<i64> = fields.whole("save_total_limit", -1..=MAX_COUNT)?;
        Ok(Self {
            every: every.unwrap_or(Interval::Never),
            on_best: every.is_none(),
            limit: limit.filter(|limit| *limit > 0).map(|limit| limit as usize),
            only_model: fields.flag("save_only_model")?,
            resume: resume.unwrap_or(Resume::ByItself),
            resume_with_changed_data: fields.flag("resume_with_changed_data")?,
        })
    }
}
