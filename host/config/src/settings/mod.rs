//! The typed settings of a run. Each submodule reads one group of config keys.
//!
//! A field's comment names the key that sets it, and its default. `docs/keys.md` lists the same keys for users.

mod chat;
mod data;
mod evaluation;
mod export;
mod interval;
mod model;
mod optimizer;
mod output;
mod overridden;
mod preference;
mod save;
mod scheduler;
mod train;
mod trained_modules;
mod vocabulary;

use fthost_types::{Bytes, Error, Reason, Result};

pub use self::chat::ChatSettings;
pub use self::data::*;
pub use self::evaluation::*;
pub use self::export::{ExportDType, ExportSettings};
pub use self::interval::Interval;
pub use self::model::{
    LoraSettings, LoraTargets, ModelSettings, Precision, QuantizationBits, RopeScalingKind, RopeScalingRequest,
};
pub use self::optimizer::{OptimizerSettings, Warmup};
pub use self::output::OutputSettings;
pub use self::preference::*;
pub use self::save::{Resume, SaveSettings};
pub use self::scheduler::Scheduler;
pub use self::train::{Length, TrainSettings};
pub use self::trained_modules::*;
pub use self::vocabulary::*;
use crate::document::Document;
use crate::fields::Fields;
use crate::key_check::{KeyCheck, check_keys};
use crate::keys::take_loop_keys;

/// The upper limit for a key that counts steps, rows or the like, and has no tighter limit of its own.
const MAX_COUNT: i64 = 1 << 40;

/// Everything that a config decides, validated. The defaults are LLaMA-Factory's.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The base model, the adapters to load, the precision and the quantization.
    pub model: ModelSettings,
    /// The rank, scale, dropout and target modules of the LoRA adapter.
    pub lora: LoraSettings,
    /// The modules and the tokens' rows that are trained beside LoRA.
    pub trained_modules: TrainedModuleSettings,
    /// The tokens to add to the model's own.
    pub vocabulary: VocabularySettings,
    /// The loss and the reference model of the stages that train on preferences.
    pub preference: PreferenceSettings,
    /// The datasets, and how their rows become tokens.
    pub data: DataSettings,
    /// The batch size, the length of the run and the seeds.
    pub train: TrainSettings,
    /// AdamW's hyperparameters and the learning-rate schedule.
    pub optimizer: OptimizerSettings,
    /// When to evaluate, and what to do with the best result.
    pub evaluation: EvalSettings,
    /// Where results go, and how often metrics are logged.
    pub output: OutputSettings,
    /// When to save checkpoints, and which one to resume.
    pub save: SaveSettings,
    /// The settings of `fthost export`.
    pub export: ExportSettings,
    /// The sampling settings of `fthost chat`, and of a run that generates.
    pub chat: ChatSettings,
    /// The most memory that this run may take on each device (`memory_budget`). It can only lower `--memory`.
    pub memory_budget: Option<Bytes>,
    /// The most sequences of full length that a plan reserves a KV cache for (`sampling_width`).
    pub sampling_width: Option<usize>,
    /// The devices to run on, by names that the broker resolves, such as `cuda:0` (`device`). `None` means all of the
    /// experiment's devices.
    pub devices: Option<Vec<String>>,
    /// Whether a guest runs the training loop. No key sets this; [`Self::for_trainer`] does.
    pub is_trainer: bool,
    /// The messages for the user about keys that were accepted but have no effect.
    pub notices: Vec<String>,
}

impl Settings {
    /// Parses and validates a config in YAML or JSON, for a run of fthost's own training loop.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(Document::parse(text)?)
    }

    /// Parses and validates a config for a guest's trainer.
    ///
    /// The guest runs the training loop, so the keys of fthost's own loop are ignored with a notice, and rows are never
    /// packed.
    pub fn for_trainer(text: &str) -> Result<Self> {
        let mut document = Document::parse(text)?;
        let notice = take_loop_keys(&mut document.0);
        if document.get("output_dir").is_none() {
            // The usual default is outside the folders that a guest may write.
            document.set("output_dir=saves/trainer_output")?;
        }
        let mut settings = Self { is_trainer: true, ..Self::read(document)? };
        settings.notices.extend(notice);
        if settings.sampling_width.is_some() && settings.memory_budget.is_none() {
            let notice = "sampling_width ignored: without memory_budget, a trainer takes its leanest plan";
            settings.notices.push(notice.to_owned());
        }
        settings.data.packing = None;
        Ok(settings)
    }

    /// Validates a whole config. The error names every problem that can be found, and not only the first.
    fn read(Document(mut config): Document) -> Result<Self> {
        let is_v1_schema = config.contains_key("model")
            && !config.contains_key("model_name_or_path")
            && config.keys().any(|key| key.ends_with("_config"));
        if is_v1_schema {
            let message = "the schema of LLaMA-Factory's v1 trainer is not supported; use the usual keys";
            return Err(Error::unsupported(message));
        }
        let KeyCheck { mut refusals, notices } = check_keys(&config);
        // Reading stops at the first wrong value. That key is noted and removed, so that a retry finds the next.
        loop {
            let error = match Self::read_supported(&mut Fields(config.clone()), notices.clone()) {
                Ok(settings) if refusals.is_empty() => return Ok(settings),
                Ok(_) => break,
                Err(error) => error,
            };
            // The message about a wrong value starts with its key.
            let key = error.message.split_once(':').map_or("", |(key, _)| key);
            if config.remove(key).is_none() {
                // A key is missing or two contradict each other, which may well follow from an earlier refusal.
                if refusals.is_empty() {
                    refusals.push(error);
                }
                break;
            }
            if key == "lr_scheduler_type" {
                // The arguments were meant for the refused schedule, so they would be wrong for the default one.
                config.remove("lr_scheduler_kwargs");
            }
            if key == "finetuning_type" {
                // Another tuning method has keys of its own, so the method is named before them.
                refusals.insert(0, error);
            } else {
                refusals.push(error);
            }
        }
        Err(combine_errors(&refusals))
    }

    /// Reads the supported keys, and stops at the first problem.
    fn read_supported(fields: &mut Fields, mut notices: Vec<String>) -> Result<Self> {
        fields.choice("finetuning_type", &[("lora", ())])?;
        preference::refuse_ppo(fields)?;
        notices.extend(overridden::notices(&fields.0));
        let train = TrainSettings::read(fields)?;
        let output = OutputSettings::read(fields, &mut notices)?;
        let data = DataSettings::read(fields, train.seed)?;
        notices.extend(data.notices());
        let evaluation = EvalSettings::read(fields, &data, train.do_train == Some(true), output.logging, &mut notices)?;
        Ok(Self {
            lora: LoraSettings::read(fields)?,
            trained_modules: TrainedModuleSettings::read(fields)?,
            vocabulary: VocabularySettings::read(fields, &mut notices)?,
            preference: PreferenceSettings::read(fields, data.stage, &mut notices)?,
            optimizer: OptimizerSettings::read(fields, &mut notices)?,
            save: SaveSettings::read(fields, evaluation.every, &mut notices)?,
            export: ExportSettings::read(fields)?,
            chat: ChatSettings::read(fields)?,
            memory_budget: fields.size("memory_budget")?,
            sampling_width: fields.whole("sampling_width", 1..=256)?,
            devices: fields.names("device")?,
            // The model comes last, so that a missing one hides no wrong value.
            model: ModelSettings::read(fields, data.cutoff_len, &mut notices)?,
            is_trainer: false,
            data,
            train,
            evaluation,
            output,
            notices,
        })
    }

    /// Sets the number of data parallel devices, which multiplies the rows in a step.
    pub fn with_world_size(mut self, count: usize) -> Self {
        self.train.world_size = count as u64;
        self
    }

    /// Returns whether the work needs gradients.
    ///
    /// A guest's trainer does unless its config says `do_train: false`. Any other run does unless it asks for
    /// evaluation or prediction without `do_train: true`.
    pub fn trains(&self) -> bool {
        if self.is_trainer {
            self.train.do_train != Some(false)
        } else {
            self.train.do_train == Some(true) || !self.evaluation.has_task()
        }
    }

    /// Checks that the config has the keys that a run needs, and that planning can do without.
    pub fn check_runnable(&self) -> Result<()> {
        let missing = |message| Err(Error::invalid(Reason::MissingKey, message));
        if self.train.do_train != Some(true) && !self.evaluation.has_task() {
            missing(
                "neither do_train nor do_eval is true, so there is nothing to do; set `do_train: true`, or \
                 `do_eval: true` to only evaluate",
            )
        } else if self.evaluation.asked && !self.data.has_eval_rows() {
            missing("do_eval and eval_strategy need rows to evaluate; set val_size or eval_dataset")
        } else if self.evaluation.predicts && !self.data.has_eval_rows() {
            missing("do_predict needs rows to predict; set eval_dataset or val_size")
        } else if self.data.datasets.is_empty() && (self.trains() || self.data.holdout.is_some()) {
            missing("dataset is missing; name one from dataset_info.json, or a file")
        } else if !self.trains() && matches!(self.save.resume, Resume::Newest | Resume::From(_)) {
            missing(
                "resume_from_checkpoint needs `do_train: true`; to evaluate a checkpoint, remove resume_from_checkpoint \
                 and name the checkpoint as adapter_name_or_path",
            )
        } else {
            Ok(())
        }
    }
}

/// Joins the refusals of one config into one error, which has the reason of the first.
fn combine_errors(refusals: &[Error]) -> Error {
    if let [only] = refusals {
        return only.clone();
    }
    let listed: Vec<_> = (1..).zip(refusals).map(|(number, error)| format!("({number}) {}", error.message)).collect();
    let reason = refusals.first().map_or(Reason::BadConfig, |first| first.reason.clone());
    Error::invalid(reason, format!("the config has {} problems: {}", refusals.len(), listed.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(more: &str) -> Result<Settings> {
        Settings::parse(&format!("model_name_or_path: m\n{more}"))
    }

    #[test]
    fn a_misspelt_key_is_refused_with_the_nearest_real_one() {
        for (typed, meant) in [
            ("lora_rnak", "lora_rank"),
            ("adam_beta_2", "adam_beta2"),
            ("learning_rte", "learning_rate"),
            ("cutoff_length", "cutoff_len"),
            ("Output-Dir", "output_dir"),
            ("num_epochs", "num_train_epochs"),
            ("evaluation_strategy", "eval_strategy"),
            ("max_seq_length", "cutoff_len"),
            ("max_seq_lenght", "cutoff_len"),
            ("max_lenght", "cutoff_len"),
            ("sequence_len", "cutoff_len"),
            ("lora_r", "lora_rank"),
            ("micro_batch_size", "per_device_train_batch_size"),
        ] {
            let error = parse(&format!("{typed}: 1")).unwrap_err();
            assert_eq!(error.message, format!("unknown key {typed:?}; did you mean {meant:?}?"));
        }
    }

    #[test]
    fn a_key_that_would_change_the_result_is_refused_by_name() {
        for line in [
            "pissa_init: true",
            "quantization_bit: 3",
            "quantization_type: fp4\nquantization_bit: 4",
            "quantization_method: hqq\nquantization_bit: 8",
            "stage: ppo",
            "optim: sgd",
        ] {
            let (key, _) = line.split_once(':').unwrap();
            assert!(parse(line).unwrap_err().message.contains(key), "{line}");
        }
    }

    #[test]
    fn a_key_that_is_merely_similar_to_another_gets_no_suggestion() {
        for key in ["min_p", "min_new_tokens", "adam_beta3", "use_lora", "load_in_4bit", "banana"] {
            let error = parse(&format!("{key}: 1")).unwrap_err();
            assert!(error.reason == Reason::UnknownKey && !error.message.contains("did you mean"), "{error}");
        }
    }

    #[test]
    fn everything_that_is_unsupported_is_named_at_once() {
        let wrong = [
            "finetuning_type: full",
            "stage: ppo",
            "pissa_init: true",
            "streaming: true",
            "optim: adamw_8bit",
            "lr_scheduler_type: greedy",
            "quantization_bit: 3",
            "lora_r: 4",
            "banana: 1",
        ];
        let error = parse(&format!("{}\nlr_scheduler_kwargs: {{patience: 2}}", wrong.join("\n"))).unwrap_err();
        for line in wrong {
            assert!(error.message.contains(line.split_once(':').unwrap().0), "{line} is not in {error}");
        }
        assert!(!error.message.contains("patience"), "{error}");
    }

    #[test]
    fn a_key_that_looks_as_if_it_matters_gets_a_notice_when_it_does_not() {
        for lines in [
            "max_length: 128",
            "use_cpu: true",
            "freeze_trainable_layers: 4",
            "galore_rank: 64",
            "pref_beta: 0.5",
            "num_train_epochs: 2\nmax_steps: 5",
            "eval_steps: 5",
            "quantization_type: fp4",
            "double_quantization: false\nquantization_bit: 8",
            "logging_steps: 5\nlogging_strategy: epoch",
            "data_seed: 1\ndisable_shuffling: true",
            "default_system: Be brief\nstage: pt",
        ] {
            let (key, _) = lines.split_once(':').unwrap();
            let notices = parse(lines).unwrap().notices;
            assert!(matches!(&notices[..], [only] if only.starts_with(&format!("{key} ignored: "))), "{notices:?}");
        }
        let in_effect = "num_train_epochs: 2\nmax_steps: -1\nquantization_bit: 4\ndouble_quantization: false\n\
                         logging_steps: 5\ndata_seed: 1\ndefault_system: Be brief\npref_beta: 0.1\nuse_cpu: false";
        assert_eq!(parse(in_effect).unwrap().notices, [""; 0]);
    }

    #[test]
    fn wrong_arguments_of_a_schedule_are_all_named() {
        let keys = "lr_scheduler_type: warmup_stable_decay\nlr_scheduler_kwargs: {decay_type: steep, power: 2}";
        let message = parse(keys).unwrap_err().message;
        assert!(message.contains("linear, cosine, 1-sqrt") && message.contains("power is no argument"), "{message}");
    }

    #[test]
    fn keys_that_do_nothing_change_nothing() {
        let noop = "ddp_backend: nccl\npissa_init: False\nval_size: 0.0\neval_strategy: no\n\
                    resume_from_checkpoint: null\nreport_to: [none]\nlr_scheduler_kwargs: {}";
        assert_eq!(parse(noop).unwrap(), parse("").unwrap());
    }

    #[test]
    fn keys_that_work_around_memory_are_accepted_with_one_notice() {
        let notices = parse("deepspeed: z3.json\nflash_attn: fa2").unwrap().notices;
        assert!(matches!(&notices[..], [only] if only.starts_with("deepspeed, flash_attn ignored")), "{notices:?}");
    }

    #[test]
    fn keys_that_contradict_each_other_are_refused() {
        for (keys, named) in [
            ("val_size: 0.1\neval_dataset: e", "val_size"),
            ("stage: pt\nneat_packing: true", "neat_packing"),
            ("val_size: 2\nearly_stopping_steps: 2", "eval_strategy"),
            ("val_size: 2\nsave_strategy: best", "eval_strategy"),
            ("val_size: 2\neval_strategy: steps\nlogging_steps: 0", "eval_steps"),
            ("do_train: true\ndataset: d\neval_strategy: epoch", "val_size or eval_dataset"),
        ] {
            let error = parse(keys).and_then(|settings| settings.check_runnable()).unwrap_err();
            assert!(error.message.contains(named), "{error}");
        }
    }

    #[test]
    fn spellings_of_one_config_agree() {
        let clean = parse("learning_rate: 0.0001\nbf16: true\nlora_target: q_proj,v_proj\nmax_steps: 1000").unwrap();
        for text in [
            "\u{feff}model_name_or_path: m\r\nlearning_rate: 1e-4\r\nbf16: Yes\r\nlora_target: [q_proj, v_proj]\r\nmax_steps: 1e3\r\n",
            "{\n\t\"model_name_or_path\":\"m\",\"learning_rate\":\"1e-4\",\"bf16\":true,\n\t\"lora_target\":\"q_proj, v_proj\",\"max_steps\":1000.0}",
        ] {
            assert_eq!(Settings::parse(text).unwrap(), clean);
        }
    }

    #[test]
    fn bad_values_name_their_key() {
        for line in [
            "lora_rank: 0",
            "lora_rank: 2.5",
            "cutoff_len: -1",
            "lora_dropout: 1",
            "bf16: maybe",
            "memory_budget: lots",
            "sampling_width: 257",
        ] {
            let (key, _) = line.split_once(':').unwrap();
            assert!(parse(line).unwrap_err().message.starts_with(&format!("{key}: found")), "{line}");
        }
        assert!(parse("seed: 1\nseed: 2").unwrap_err().message.contains("seed"));
    }

    #[test]
    fn overrides_are_typed_and_sentences_stay_whole() {
        let mut document = Document::parse("model_name_or_path: m\nbf16: true").unwrap();
        for assignment in ["bf16=false", "learning_rate=1e-4", "default_system=Rule #1: be 😀 brief", "output_dir=1.10"]
        {
            document.set(assignment).unwrap();
        }
        let settings = Settings::parse(&document.to_string()).unwrap();
        assert_eq!((settings.model.precision, settings.optimizer.learning_rate), (Precision::F32, 1e-4));
        assert_eq!(settings.output.dir.to_str(), Some("1.10"));
        assert_eq!(settings.data.default_system.unwrap(), "Rule #1: be 😀 brief");
    }

    #[test]
    fn configs_past_the_limits_are_refused() {
        let bomb =
            (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
        for text in [bomb, "[".repeat(100_000), "# pad\n".repeat(200_000)] {
            assert!(matches!(Settings::parse(&text).unwrap_err().reason, Reason::BadConfig | Reason::TooLarge));
        }
    }
}
