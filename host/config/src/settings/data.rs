//! The settings that say which datasets a config reads, and how their rows become tokens.

mod columns;
mod mixing;

use std::path::PathBuf;

use encoding_rs::Encoding;
use fthost_types::{Error, Reason, Result};

pub use self::columns::{ColumnRole, NamedColumns};
pub use self::mixing::{Interleaving, StoppingRule};
use super::MAX_COUNT;
use crate::fields::Fields;
use crate::value::as_flag;

const MAX_CUTOFF_LEN: i64 = 1 << 20;
/// The value of `cutoff_len` in a config that has none.
pub const DEFAULT_CUTOFF_LEN: usize = 2048;
const MAX_PACKED_TOGETHER: i64 = 100_000;

/// The `stage` key, which says what a run trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Supervised fine-tuning reads chats, and trains their replies.
    Sft,
    /// Continued pre-training reads documents, and trains all their tokens.
    Pt,
    /// Direct preference optimization reads pairs, and makes the chosen reply likelier than the rejected one.
    Dpo,
    /// KTO reads single replies, each marked as desirable or not.
    Kto,
    /// Reward modelling reads pairs, and trains a value head to score the chosen reply higher.
    Rm,
}

impl Stage {
    const ALL: [Self; 5] = [Self::Sft, Self::Pt, Self::Dpo, Self::Kto, Self::Rm];

    /// The value of the `stage` key. Checkpoints store it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sft => "sft",
            Self::Pt => "pt",
            Self::Dpo => "dpo",
            Self::Kto => "kto",
            Self::Rm => "rm",
        }
    }

    pub fn row_kind(self) -> RowKind {
        match self {
            Self::Sft => RowKind::Chat,
            Self::Pt => RowKind::Document,
            Self::Dpo | Self::Rm => RowKind::Pair,
            Self::Kto => RowKind::Feedback,
        }
    }
}

/// What a dataset's rows are read as. Several stages may read the same kind, so code that reads or tokenizes rows asks
/// for this and not for the [`Stage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowKind {
    /// A row is a list of messages, which goes through a chat template.
    Chat,
    /// A row is plain text.
    Document,
    /// A row is a prompt with a chosen and a rejected reply.
    Pair,
    /// A row is a prompt with one reply, and a label that says whether the reply is desirable.
    Feedback,
}

/// The `enable_thinking` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The config does not have the key.
    Unset,
    /// The key is true or false.
    Asked(bool),
    /// The key is null, so a row reasons only if it has reasoning.
    Mixed,
}

impl Thinking {
    /// Returns the key's value, if the config sets it to true or false.
    pub fn asked(self) -> Option<bool> {
        if let Self::Asked(on) = self { Some(on) } else { None }
    }

    /// Whether the reasoning in a row is kept.
    pub fn keeps_reasoning(self) -> bool {
        self != Self::Asked(false)
    }

    /// Whether an empty `<think>` block is trained as part of the reply. Otherwise it is part of the prompt.
    pub fn trains_empty_reasoning(self) -> bool {
        matches!(self, Self::Unset | Self::Asked(true))
    }
}

/// The `val_size` key, which says how many of the training rows are held out for evaluation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holdout {
    Fraction(f64),
    Rows(u64),
}

/// The settings of sequence packing, which puts several examples in one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Whether the config asks for packing, as opposed to the stage's default. Rows are then one token shorter, as they
    /// are in LLaMA-Factory.
    pub explicit: bool,
    /// Whether attention stops at the boundaries between the examples in a row (`neat_packing`).
    pub neat: bool,
}

/// Says which rows LLaMA-Factory preprocesses together. Rows are packed, and KTO's replies are exchanged, within such a
/// batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preprocessing {
    /// The number of shards into which LLaMA-Factory would cut the dataset (`preprocessing_num_workers`).
    pub shards: u64,
    /// The number of a shard's rows that make a batch (`preprocessing_batch_size`).
    pub batch_rows: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DataSettings {
    pub stage: Stage,
    pub datasets: Vec<String>,
    pub eval_datasets: Vec<String>,
    /// Whether `dataset` and `eval_dataset` together have more than one name.
    pub names_several_datasets: bool,
    /// Whether each of `eval_datasets` is kept apart from the others (`eval_on_each_dataset`).
    pub evaluates_each_dataset: bool,
    /// Whether a chat is encoded as one prompt and its last reply. No key sets this; [`Self::for_generation`] does.
    pub last_reply_only: bool,
    /// The columns that `dataset_columns` names. There are none without the key.
    pub columns: NamedColumns,
    /// How several datasets are interleaved (`mix_strategy`). By default they are concatenated.
    pub interleaving: Option<Interleaving>,
    pub holdout: Option<Holdout>,
    /// The seed that chooses the held-out rows, and the rows that `num_samples` and `interleave_probs` draw.
    pub seed: u64,
    /// The folder of `dataset_info.json` (`dataset_dir`).
    pub dir: PathBuf,
    /// The encoding of text files, if it is not UTF-8 (`dataset_encoding`).
    pub encoding: Option<&'static Encoding>,
    /// The name of one of LLaMA-Factory's chat templates. Without one, the model's own template is used.
    pub template: Option<String>,
    pub thinking: Thinking,
    pub preserve_thinking: bool,
    pub default_system: Option<String>,
    pub cutoff_len: usize,
    pub packing: Option<Packing>,
    pub preprocessing: Preprocessing,
    pub max_samples: Option<u64>,
    pub train_on_prompt: bool,
    pub mask_history: bool,
}

impl DataSettings {
    pub(super) fn read(fields: &mut Fields, seed: u64) -> Result<Self> {
        let stage = fields.choice("stage", &Stage::ALL.map(|stage| (stage.name(), stage)))?.unwrap_or(Stage::Sft);
        let asks_packing = fields.switch("packing")?;
        let neat = fields.flag("neat_packing")?;
        let packing = Packing { explicit: neat || asks_packing == Some(true), neat };
        let preprocessing = Preprocessing {
            shards: fields.whole("preprocessing_num_workers", 0..=MAX_COUNT)?.unwrap_or(0).max(1),
            batch_rows: fields.whole("preprocessing_batch_size", 1..=MAX_PACKED_TOGETHER)?.unwrap_or(1000),
        };
        let expected = "a share of the rows below 1, or a whole number of them";
        let holdout = match fields.number("val_size", expected, |n| n >= 0.0 && (n < 1.0 || n.fract() == 0.0))? {
            None | Some(0.0) => None,
            Some(fraction @ ..1.0) => Some(Holdout::Fraction(fraction)),
            Some(rows) => Some(Holdout::Rows(rows as u64)),
        };
        let thinking_without_value =
            if fields.0.contains_key("enable_thinking") { Thinking::Mixed } else { Thinking::Unset };
        let datasets = fields.names("dataset")?.unwrap_or_default();
        let eval_datasets = fields.names("eval_dataset")?.unwrap_or_default();
        let settings = Self {
            stage,
            names_several_datasets: datasets.len() + eval_datasets.len() > 1,
            // The settings of evaluation take this key, and check its value.
            evaluates_each_dataset: fields.0.get("eval_on_each_dataset").and_then(as_flag) == Some(true),
            last_reply_only: false,
            columns: columns::read(fields, stage)?,
            interleaving: Interleaving::read(fields, datasets.len(), eval_datasets.len())?,
            datasets,
            eval_datasets,
            preprocessing,
            holdout,
            seed,
            dir: fields.name("dataset_dir")?.unwrap_or_else(|| "data".to_owned()).into(),
            encoding: read_encoding(fields)?,
            thinking: fields.switch("enable_thinking")?.map_or(thinking_without_value, Thinking::Asked),
            preserve_thinking: fields.flag("preserve_thinking")?,
            template: fields.name("template")?.map(crate::template_names::check).transpose()?,
            default_system: fields.text("default_system")?,
            cutoff_len: fields.whole("cutoff_len", 2..=MAX_CUTOFF_LEN)?.unwrap_or(DEFAULT_CUTOFF_LEN),
            packing: (neat || asks_packing.unwrap_or(stage == Stage::Pt)).then_some(packing),
            max_samples: fields.whole("max_samples", 1..=MAX_COUNT)?,
            train_on_prompt: fields.flag("train_on_prompt")?,
            mask_history: fields.flag("mask_history")?,
        };
        settings.check_contradictions()?;
        Ok(settings)
    }

    fn check_contradictions(&self) -> Result<()> {
        let refuse = |message: &str| Err(Error::invalid(Reason::BadValue, message));
        if self.train_on_prompt && self.mask_history {
            return refuse("train_on_prompt and mask_history contradict each other; set only one");
        }
        if self.holdout.is_some() && !self.eval_datasets.is_empty() {
            return refuse("val_size and eval_dataset both name the rows to evaluate; set only one");
        }
        let is_neat = self.packing.is_some_and(|packing| packing.neat);
        if self.row_kind() == RowKind::Document && (is_neat || self.train_on_prompt || self.mask_history) {
            return refuse("neat_packing, train_on_prompt and mask_history are for stage sft; remove them for pt");
        }
        if matches!(self.row_kind(), RowKind::Pair | RowKind::Feedback) {
            let stage = self.stage.name();
            let keys = [
                ("neat_packing", is_neat),
                ("packing", self.packing.is_some()),
                ("train_on_prompt", self.train_on_prompt),
            ];
            if let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set) {
                return refuse(&format!(
                    "{key}: stage {stage} scores each reply by itself, without its prompt; remove the key"
                ));
            }
        }
        Ok(())
    }

    /// Returns a notice for each key that was read and has no effect.
    pub(super) fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if self.mask_history && matches!(self.row_kind(), RowKind::Pair | RowKind::Feedback) {
            notices.push(format!("mask_history ignored: stage {} never trains on the history", self.stage.name()));
        }
        if self.interleaving.is_some() && self.datasets.len() < 2 && self.eval_datasets.len() < 2 {
            notices.push("mix_strategy ignored: there is only one dataset".to_owned());
        }
        notices
    }

    pub fn row_kind(&self) -> RowKind {
        self.stage.row_kind()
    }

    pub fn has_eval_rows(&self) -> bool {
        self.holdout.is_some() || !self.eval_datasets.is_empty()
    }

    /// Returns the most tokens that a row may have.
    pub fn row_len(&self) -> usize {
        self.cutoff_len - usize::from(self.packing.is_some_and(|packing| packing.explicit))
    }

    /// Returns the settings under which each row is a prompt to generate from, followed by the expected reply.
    pub fn for_generation(&self) -> Self {
        Self { last_reply_only: true, packing: None, train_on_prompt: false, ..self.clone() }
    }
}

/// Reads `dataset_encoding`. UTF-8 gives `None`, because it needs no conversion.
fn read_encoding(fields: &mut Fields) -> Result<Option<&'static Encoding>> {
    let encoding = fields.take("dataset_encoding", "a name such as windows-1252, gbk or utf-16le", |label| {
        // Python spells `latin1` as `latin-1`.
        Encoding::for_label_no_replacement(label.as_str()?.replace("latin-", "latin").as_bytes())
    })?;
    Ok(encoding.filter(|encoding| *encoding != encoding_rs::UTF_8))
}
