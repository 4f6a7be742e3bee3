//! Describes a config to the engine's planner, and completes the planner's report for the user.

use fthost_backend::{Cpu, DType, Quantization};
use fthost_config::{ModelSettings, Precision, QuantizationBits, Settings, Stage};
use fthost_data::ROW_ALLOWANCE;
use fthost_engine::{Environment, Lora, Plan, Planner, Workload};
use fthost_model::{HeadOutput, Noise, Storage};
use fthost_protocol::Job;
use fthost_types::{AvailableMemory, Bytes, Offer, PlanReport, Result};

use crate::advice::advise;
use crate::metrics::scoring_bytes;
use crate::model_files::{ModelFiles, RefModelFiles};

/// A trainer takes the widest plan that fits its budget, even if it never samples. A larger default would take memory
/// from the other trainers of released guests.
const DEFAULT_SAMPLING_WIDTH: usize = 32;

/// The host memory for each row of a step, while the row waits for its micro-batch.
const BYTES_PER_ROW: u64 = 96;
/// The same for a row of a preference stage, which has two sequences with a reference log-probability each.
const BYTES_PER_GROUP: u64 = 384;
/// The host memory for each token of a trainer's longest sequence, on its way through the pipe and back.
const BYTES_PER_CALLED_TOKEN: usize = 96;

pub struct PlanInputs<'a> {
    job: &'a Job,
    settings: &'a Settings,
    model_files: &'a ModelFiles,
    ref_model: Option<&'a RefModelFiles>,
    pub lora: Lora,
}

impl<'a> PlanInputs<'a> {
    pub fn new(job: &'a Job, settings: &'a Settings, model_files: &'a ModelFiles) -> Result<Self> {
        Ok(Self { job, settings, model_files, ref_model: None, lora: model_files.lora(settings)? })
    }

    /// Makes the plans cover the run's `ref_model` too, if it has one.
    pub fn with_ref_model(self, ref_model: Option<&'a RefModelFiles>) -> Self {
        Self { ref_model, ..self }
    }

    pub fn planner(&self) -> Result<Planner<'_>> {
        let Settings { model, data, train, .. } = self.settings;
        let group_output = self.group_output();
        let sequences_per_row = if group_output.is_some() { 2 } else { 1 };
        let workload = Workload {
            base: &self.model_files.base,
            storage: storage(model),
            tuning: &self.lora,
            cutoff_len: data.cutoff_len,
            rows_per_rank: (sequences_per_row * train.per_device_batch_size * train.gradient_accumulation_steps)
                as usize,
            trains: self.settings.trains(),
            noise: Noise {
                dropout: !self.zeroes_dropout(),
                neftune_alpha: train.neftune_noise_alpha.map(|alpha| alpha as f32),
            },
            group_output,
            samples: self.settings.is_trainer,
            new_tokens_past_cutoff: self.settings.evaluation.generates.then_some(self.settings.chat.max_new_tokens),
            sampling_width: self.settings.sampling_width.unwrap_or(DEFAULT_SAMPLING_WIDTH),
        };
        let environment = Environment {
            device_kind: self.job.device_kind,
            threads: self.job.threads,
            world_size: train.world_size,
            offloads_to_tmpfs: fthost_files::is_on_tmpfs(Cpu::offload_folder()),
            tokenizer_bytes: self.tokenizer_bytes() + scoring_bytes(self.settings),
            data_bytes: self.data_bytes(),
        };
        let planner = Planner::new(workload, environment)?;
        match self.ref_model {
            Some(ref_model) => ref_model.add_to(planner, workload, self.settings),
            None => Ok(planner),
        }
    }

    /// What the stage's objective reads of each sequence, unless its loss is a plain cross-entropy. A trainer's plan
    /// covers every objective, whatever its stage.
    fn group_output(&self) -> Option<HeadOutput> {
        match self.settings.data.stage {
            _ if self.settings.is_trainer => None,
            Stage::Sft | Stage::Pt => None,
            Stage::Dpo | Stage::Kto => Some(HeadOutput::LogProbs),
            Stage::Rm => Some(HeadOutput::Rewards),
        }
    }

    /// As in LLaMA-Factory, DPO and KTO train without dropout, whose noise would pass for a difference from the
    /// reference.
    fn zeroes_dropout(&self) -> bool {
        matches!(self.settings.data.stage, Stage::Dpo | Stage::Kto) && !self.settings.is_trainer
    }

    /// Says what the user must be told about the config, now that the models and the adapters are known.
    pub fn notices(&self) -> Vec<String> {
        let Settings { model, data, preference, .. } = self.settings;
        let mut notices = self.model_files.config_notices(self.settings, &self.lora.layout);
        notices.extend(self.ref_model.map(|ref_model| ref_model.notices.clone()).unwrap_or_default());
        if preference.ref_model.is_some() && self.ref_model.is_none() {
            notices.push("ref_model ignored: the run neither trains nor evaluates".to_owned());
        }
        if let (Some(bits), Some(ref_model), Some(_)) = (model.bits, &preference.ref_model, self.ref_model)
            && ref_model.bits != Some(bits)
        {
            notices.push(format!(
                "ref_model is not quantized as the policy is, so the rewards include the policy's quantization error; \
                 to quantize both alike, set `ref_model_quantization_bit: {}`",
                bits as u8
            ));
        }
        if !self.settings.trains() || self.settings.is_trainer {
            return notices;
        }
        if self.zeroes_dropout() && self.lora.layout.spec.dropout > 0.0 {
            notices.push(format!("lora_dropout ignored: stage {} trains without dropout", data.stage.name()));
        }
        if let Some(adapter) = &model.adapter
            && preference.uses_reference
            && preference.ref_model.is_none()
        {
            notices.push(format!(
                "the reference is the model without the adapter {}, which is trained further; to make the model with \
                 that adapter the reference, as is usual after sft, set `create_new_adapter: true`",
                adapter.display()
            ));
        }
        notices
    }

    pub fn leanest(&self) -> Result<Offer> {
        Ok(self.planner()?.leanest()?.offer)
    }

    /// Describes the `granted` plan. If there is none, it describes the `leanest` one, with the changes to the config
    /// that would make it fit.
    pub fn report(
        &self,
        planner: &Planner,
        granted: Option<&Plan>,
        leanest: &Plan,
        available: AvailableMemory,
    ) -> Result<PlanReport> {
        let mut report = planner.report(granted.unwrap_or(leanest), leanest);
        report.fits = granted.is_some();
        report.available_bytes = available.device;
        report.dataset_note = self.model_files.reading_cost.note.clone();
        if !report.fits {
            // The rank of a saved adapter cannot be changed.
            let lora_rank = self.model_files.adapter.is_none().then_some(self.lora.layout.spec.rank);
            let leanest_of = |settings: &Settings| {
                PlanInputs::new(self.job, settings, self.model_files)?.with_ref_model(self.ref_model).leanest()
            };
            let is_quantized = self.model_files.base.quantization.is_some();
            report.advice = advise(self.settings, lora_rank, is_quantized, available, leanest_of)?;
        }
        Ok(report)
    }

    /// The tokenizers of the policy and of `ref_model` are loaded one after the other.
    fn tokenizer_bytes(&self) -> Bytes {
        let of_ref_model = self.ref_model.map_or(Bytes::ZERO, |ref_model| ref_model.files.tokenizer_bytes);
        self.model_files.tokenizer_bytes.max(of_ref_model)
    }

    /// What the worker takes of the host's memory to read rows and to hold them.
    fn data_bytes(&self) -> Bytes {
        // Datasets are read before adapters are merged, so the two share one allowance.
        let base = &self.model_files.base;
        let mut merging = base.merging_bytes();
        let mut reading = base.reading_bytes();
        if let Some(ref_model) = self.ref_model {
            merging = merging.max(ref_model.files.base.merging_bytes());
            reading += ref_model.files.base.reading_bytes();
        }
        reading += self.model_files.reading_cost.bytes.max(merging);
        let bytes_per_row = if self.group_output().is_some() { BYTES_PER_GROUP } else { BYTES_PER_ROW };
        let step_rows = Bytes(self.settings.train.global_batch_size() * bytes_per_row);
        let called_tokens = if self.settings.is_trainer { self.settings.data.cutoff_len } else { 0 };
        ROW_ALLOWANCE + reading + step_rows + Bytes::from(called_tokens * BYTES_PER_CALLED_TOKEN)
    }
}

/// How the config asks for the model to be held on its device.
pub fn storage(model: &ModelSettings) -> Storage {
    let activations = match model.precision {
        Precision::F32 => DType::F32,
        Precision::Bf16 => DType::Bf16,
    };
    let quantization = model.bits.map(|bits| match bits {
        QuantizationBits::Eight => Quantization::Int8,
        QuantizationBits::Four if model.double_quantization => Quantization::Nf4Double,
        QuantizationBits::Four => Quantization::Nf4,
    });
    Storage { activations, quantization, offload: model.offload }
}
