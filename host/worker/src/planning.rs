//! Describes a config to the engine's planner, and completes the planner's report for the user.

use fthost_backend::{Cpu, DType, Quantization};
use fthost_config::{ModelSettings, Precision, QuantizationBits, Settings};
use fthost_data::ROW_ALLOWANCE;
use fthost_engine::{Environment, Lora, Plan, Planner, Workload};
use fthost_model::{Noise, Storage};
use fthost_protocol::Job;
use fthost_types::{AvailableMemory, Bytes, Offer, PlanReport, Result};

use crate::advice::advise;
use crate::model_files::ModelFiles;

/// A trainer takes the widest plan that fits its budget, even if it never samples. A larger default would take memory
/// from the other trainers of released guests.
const DEFAULT_SAMPLING_WIDTH: usize = 32;

/// The host memory for each row of a step, while the row waits for its micro-batch.
const BYTES_PER_ROW: u64 = 96;
/// The host memory for each token of a trainer's longest sequence, on its way through the pipe and back.
const BYTES_PER_CALLED_TOKEN: usize = 96;

pub struct PlanInputs<'a> {
    job: &'a Job,
    settings: &'a Settings,
    model_files: &'a ModelFiles,
    pub lora: Lora,
}

impl<'a> PlanInputs<'a> {
    pub fn new(job: &'a Job, settings: &'a Settings, model_files: &'a ModelFiles) -> Result<Self> {
        Ok(Self { job, settings, model_files, lora: model_files.lora(settings)? })
    }

    pub fn planner(&self) -> Result<Planner<'_>> {
        let Settings { model, data, train, .. } = self.settings;
        let workload = Workload {
            base: &self.model_files.base,
            storage: storage(model),
            tuning: &self.lora,
            cutoff_len: data.cutoff_len,
            rows_per_rank: (train.per_device_batch_size * train.gradient_accumulation_steps) as usize,
            trains: self.settings.trains(),
            noise: Noise { dropout: true, neftune_alpha: train.neftune_noise_alpha.map(|alpha| alpha as f32) },
            group_output: None,
            samples: self.settings.is_trainer,
            sampling_width: self.settings.sampling_width.unwrap_or(DEFAULT_SAMPLING_WIDTH),
        };
        let environment = Environment {
            device_kind: self.job.device_kind,
            threads: self.job.threads,
            world_size: train.world_size,
            offloads_to_tmpfs: fthost_files::is_on_tmpfs(Cpu::offload_folder()),
            tokenizer_bytes: self.model_files.tokenizer_bytes,
            data_bytes: self.data_bytes(),
        };
        Planner::new(workload, environment)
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
            let leanest_of = |settings: &Settings| PlanInputs::new(self.job, settings, self.model_files)?.leanest();
            let is_quantized = self.model_files.base.quantization.is_some();
            report.advice = advise(self.settings, lora_rank, is_quantized, available, leanest_of)?;
        }
        Ok(report)
    }

    /// What the worker takes of the host's memory to read rows and to hold them.
    fn data_bytes(&self) -> Bytes {
        // Datasets are read before adapters are merged, so the two share one allowance.
        let base = &self.model_files.base;
        let reading = self.model_files.reading_cost.bytes.max(base.merging_bytes()) + base.reading_bytes();
        let step_rows = Bytes(self.settings.train.global_batch_size() * BYTES_PER_ROW);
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
