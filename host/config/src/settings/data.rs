use std::path::PathBuf;

use encoding_rs::Encoding;
use fthost_types::{Error, Reason, Result};

use super::MAX_COUNT;
use crate::fields::Fields;

const MAX_CUTOFF_LEN: i64 = 1 << 20;
const MAX_PACKED_TOGETHER: i64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Conversations, of which the replies are trained.
    Sft,
    /// Documents, trained whole.
    Pt,
}

impl Stage {
    pub fn row_kind(self) -> RowKind {
        match self {
            Self::Sft => RowKind::Chat,
            Self::Pt => RowKind::Document,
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
}

/// `enable_thinking`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    Unsaid,
    Asked(bool),
    /// An explicit null: as each row has it.
    Mixed,
}

impl Thinking {
    pub fn asked(self) -> Option<bool> {
        if let Self::Asked(on) = self { Some(on) } else { None }
    }

    /// Whether a row's thoughts stay.
    pub fn reads(self) -> bool {
        self != Self::Asked(false)
    }

    /// Whether an empty thought is the reply's, and not the prompt's.
    pub fn trains(self) -> bool {
        matches!(self, Self::Unsaid | Self::Asked(true))
    }
}

/// `val_size`
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holdout {
    Share(f64),
    Rows(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Whether the config says so, and not the stage's default. Rows are then one token shorter.
    pub explicit: bool,
    /// Whether the examples in a pack are kept from seeing each other.
    pub neat: bool,
    /// LLaMA-Factory cuts a dataset into a shard for each worker, and packs each in batches of rows.
    pub shards: u64,
    pub batch_rows: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DataSettings {
    pub stage: Stage,
    pub datasets: Vec<String>,
    pub eval_datasets: Vec<String>,
    pub holdout: Option<Holdout>,
    /// Chooses the rows that are held out.
    pub seed: u64,
    pub dir: PathBuf,
    pub encoding: Option<&'static Encoding>,
    pub template: Option<String>,
    pub thinking: Thinking,
    pub preserve_thinking: bool,
    pub default_system: Option<String>,
    pub cutoff_len: usize,
    pub packing: Option<Packing>,
    pub max_samples: Option<u64>,
    pub train_on_prompt: bool,
    pub mask_history: bool,
}

impl DataSettings {
    pub(super) fn read(fields: &mut Fields, seed: u64) -> Result<Self> {
        let stage = fields.choice("stage", &[("sft", Stage::Sft), ("pt", Stage::Pt)])?.unwrap_or(Stage::Sft);
        let asked = fields.switch("packing")?;
        let neat = fields.flag("neat_packing")?;
        let packing = Packing {
            explicit: neat || asked == Some(true),
            neat,
            shards: fields.whole("preprocessing_num_workers", 0..=MAX_COUNT)?.unwrap_or(0).max(1),
            batch_rows: fields.whole("preprocessing_batch_size", 1..=MAX_PACKED_TOGETHER)?.unwrap_or(1000),
        };
        let expected = "a share of the rows below 1, or a whole number of them";
        let holdout = match fields.number("val_size", expected, |n| n >= 0.0 && (n < 1.0 || n.fract() == 0.0))? {
            None | Some(0.0) => None,
            Some(share @ ..1.0) => Some(Holdout::Share(share)),
            Some(rows) => Some(Holdout::Rows(rows as u64)),
        };
        let unsaid = if fields.0.contains_key("enable_thinking") { Thinking::Mixed } else { Thinking::Unsaid };
        let settings = Self {
            stage,
            datasets: fields.names("dataset")?.unwrap_or_default(),
            eval_datasets: fields.names("eval_dataset")?.unwrap_or_default(),
            holdout,
            seed,
            dir: fields.name("dataset_dir")?.unwrap_or_else(|| "data".to_owned()).into(),
            encoding: fields
                .take("dataset_encoding", "a name such as windows-1252, gbk or utf-16le", |label| {
                    Encoding::for_label_no_replacement(label.as_str()?.replace("latin-", "latin").as_bytes())
                })?
                .filter(|encoding| *encoding != encoding_rs::UTF_8),
            thinking: fields.switch("enable_thinking")?.map_or(unsaid, Thinking::Asked),
            preserve_thinking: fields.flag("preserve_thinking")?,
            template: fields.name("template")?.map(crate::template_names::check).transpose()?,
            default_system: fields.text("default_system")?,
            cutoff_len: fields.whole("cutoff_len", 2..=MAX_CUTOFF_LEN)?.unwrap_or(2048),
            packing: (neat || asked.unwrap_or(stage == Stage::Pt)).then_some(packing),
            max_samples: fields.whole("max_samples", 1..=MAX_COUNT)?,
            train_on_prompt: fields.flag("train_on_prompt")?,
            mask_history: fields.flag("mask_history")?,
        };
        let Self { train_on_prompt, mask_history, .. } = settings;
        let contradictions = [
            (train_on_prompt && mask_history, "train_on_prompt and mask_history contradict each other; set only one"),
            (
                holdout.is_some() && !settings.eval_datasets.is_empty(),
                "val_size and eval_dataset both name the rows to evaluate; set only one",
            ),
            (
                stage == Stage::Pt && (neat || train_on_prompt || mask_history),
                "neat_packing, train_on_prompt and mask_history are for stage sft; remove them for pt",
            ),
        ];
        match contradictions.into_iter().find(|(found, _)| *found) {
            Some((_, message)) => Err(Error::invalid(Reason::BadValue, message)),
            None => Ok(settings),
        }
    }

    pub fn row_kind(&self) -> RowKind {
        self.stage.row_kind()
    }

    pub fn has_eval_rows(&self) -> bool {
        self.holdout.is_some() || !self.eval_datasets.is_empty()
    }

    /// The most tokens in a row.
    pub fn row_len(&self) -> usize {
        self.cutoff_len - usize::from(self.packing.is_some_and(|packing| packing.explicit))
    }
}
