//! Finds a run's plans by running its real code on the `DryRun` backend.

use fthost_backend::{Costs, Cpu, Cuda, Device, DryRun, Layout};
use fthost_config::Settings;
use fthost_data::ROW_ALLOWANCE;
use fthost_model::{Adapter, Batch, Inputs, device_error};
use fthost_types::{
    Advice, AvailableMemory, Bytes, DeviceKind, Offer, PROCESS_ALLOWANCE, Part, PlanReport, Policy, Result, Strategy,
};

use crate::advice::advise;
use crate::sampler::Sampler;
use crate::{ModelFiles, TrainState};

/// How finely the count of layers that keep their activations is varied.
const KEEP_LEVELS: usize = 16;
/// Host memory for each row of a step, while it waits for its micro-batch.
const BYTES_PER_ROW: u64 = 96;

/// A trainer's longest sequence, on its way through the pipe and back.
const BYTES_PER_CALLED_TOKEN: usize = 96;
/// How many sequences of `cutoff_len` a trainer's larger plans sample at once, at least. Each step up counts as this much faster.
const SAMPLED_TOGETHER: [usize; 5] = [2, 4, 8, 16, 32];
const SAMPLING_GAIN: f64 = 0.9;

/// The touched part of each thread's stack and heap.
const BYTES_PER_THREAD: usize = 256 << 10;

/// A CUDA context with cuBLAS, on the card. No real card has given a better figure yet.
const CUDA_CONTEXT: Bytes = Bytes::mib(768);
/// The same on the host, with the driver, NVRTC and their code.
const CUDA_LIBRARIES: Bytes = Bytes::mib(2048);
/// NCCL's kernels and buffers, on the card and on the host, with the channels that the broker allows it. Estimates too.
const NCCL: [Bytes; 2] = [Bytes::mib(512), Bytes::mib(128)];
/// A card's page tables take one byte for so many of pinned memory.
const PINNED_PER_TABLE_BYTE: usize = 512;

/// What is worth trying on a kind of device.
struct Tuning {
    costs: Costs,
    /// The smallest and the largest chunks worth having, in tokens: for the MLP, and for the loss.
    chunks: [(usize, usize); 2],
    /// Past this many tokens, a larger micro-batch is no faster.
    enough_tokens: usize,
}

fn tuning(target: DeviceKind) -> Tuning {
    match target {
        DeviceKind::Cpu => Tuning { costs: Costs::CPU, chunks: [(512, 128), (2048, 512)], enough_tokens: 4096 },
        DeviceKind::Cuda => Tuning { costs: Costs::CUDA, chunks: [(1024, 512), (8192, 2048)], enough_tokens: 16_384 },
    }
}

/// One way to run a job, with its exact arena.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub strategy: Strategy,
    pub layout: Layout,
    pub offer: Offer,
    /// Only a trainer samples.
    pub(crate) sampler: Option<Sampler>,
    parts: Vec<Part>,
}

pub struct Planner<'a> {
    blueprint: &'a ModelFiles,
    settings: &'a Settings,
    target: DeviceKind,
    threads: usize,
    /// Whether the CPU would offload to a tmpfs, whose files are memory like any other.
    offloads_to_memory: bool,
    device: Device<DryRun>,
    learner: TrainState,
    /// The arena once the model is loaded.
    loaded: Layout,
    sampler: Option<Sampler>,
}

impl<'a> Planner<'a> {
    pub fn new(blueprint: &'a ModelFiles, settings: &'a Settings, target: DeviceKind, threads: usize) -> Result<Self> {
        let mut device = DryRun::device(tuning(target).costs);
        let learner = TrainState::load(&mut device, blueprint, settings)?;
        let offloads_to_memory = fthost_files::is_in_memory(Cpu::offload_folder());
        let loaded = device.used();
        let mut planner =
            Self { blueprint, settings, target, threads, offloads_to_memory, loaded, device, learner, sampler: None };
        planner.sampler = settings.is_trainer.then(|| planner.rehearse_sampling()).transpose()?;
        Ok(planner)
    }

    fn strategy(&self, rows: usize, kept_layers: usize, (mlp, loss): (usize, usize)) -> Strategy {
        let tokens = rows * self.settings.data.cutoff_len;
        // Beside a very long row's other buffers, larger chunks cost next to nothing.
        let [mlp_chunk_tokens, loss_chunk_tokens] =
            [mlp.max(tokens / 64), loss.max(tokens / 256)].map(|chunk| chunk.min(tokens));
        Strategy { micro_batch_tokens: tokens, kept_layers, mlp_chunk_tokens, loss_chunk_tokens }
    }

    fn rehearse_sampling(&mut self) -> Result<Sampler> {
        let strategy = self.strategy(1, 0, tuning(self.target).chunks[0]);
        let sampler = Sampler { strategy, cutoff_len: self.settings.data.cutoff_len, working_bytes: 0 };
        let cache =
            self.device.scope(|device| sampler.rehearse(device, &self.learner.decoder)).map_err(device_error)?;
        Ok(Sampler { working_bytes: self.device.take_peak().stack - self.loaded.stack - cache, ..sampler })
    }

    /// Scores the fullest micro-batch, which is of rows of `cutoff_len` with every token trained, and takes
    /// a step on it. A trainer also samples so many `sequences` of that length.
    fn measure(&mut self, strategy: Strategy, sequences: usize) -> Result<Candidate> {
        let cutoff_len = self.settings.data.cutoff_len;
        let tokens = strategy.micro_batch_tokens;
        let inputs = |device: &mut Device| Inputs::push(device, vec![cutoff_len; tokens / cutoff_len], tokens);
        let policy = if self.settings.is_trainer { Policy::Initial } else { Policy::Current };
        self.device.take_work();
        self.learner.under(&mut self.device, self.blueprint, policy, |device, decoder| {
            inputs(device).and_then(|inputs| decoder.forward(device, &inputs, &strategy)).map_err(device_error)
        })?;
        let mut work = self.device.take_work();
        if self.settings.trains() {
            let step = |device: &mut Device<DryRun>| {
                inputs(device).and_then(|inputs| self.learner.accumulate(device, &inputs, &strategy))
            };
            self.device.scope(step).map_err(device_error)?;
            work = self.device.take_work();
            self.learner.update(&mut self.device, self.settings.optimizer.at(0.0)).map_err(device_error)?;
        }
        self.learner.is_finite(&mut self.device).map_err(device_error)?;
        let sampling = self.learner.under(&mut self.device, self.blueprint, policy, |device, decoder| {
            let bytes = self.sampler.map_or(Ok(0), |sampler| sampler.bytes(decoder, sequences));
            Ok(device.used().stack + bytes.map_err(device_error)?)
        })?;
        let mut layout = self.device.take_peak();
        layout.stack = layout.stack.max(sampling);

        let (parts, host_bytes) = self.parts(layout, tokens);
        let disk_bytes = Bytes::from(if self.target == DeviceKind::Cpu { layout.offload } else { 0 });
        let offer = Offer {
            bytes: parts.iter().map(|part| part.bytes).sum(),
            host_bytes,
            disk_bytes,
            cost: work / tokens as f64,
        };
        Ok(Candidate { strategy, layout, offer, sampler: self.sampler, parts })
    }

    /// What a plan takes of the device, in whole MiB, and what it takes of the host besides.
    fn parts(&self, layout: Layout, tokens: usize) -> (Vec<Part>, Bytes) {
        let [values, grads] =
            [self.learner.adapter.values, self.learner.adapter.grads].map(|buf| Bytes::from(4 * buf.elements()));
        let mut parts = vec![
            ("frozen weights", Bytes::from(layout.frozen)),
            ("adapter", values),
            ("gradients", grads),
            ("optimizer state", Bytes::from(self.loaded.stack) - values - grads),
            ("activations", Bytes::from(layout.stack - self.loaded.stack)),
        ];
        let rows = ROW_ALLOWANCE
            + self.blueprint.reading.bytes.max(self.blueprint.model.merging_bytes())
            + Bytes(self.settings.train.rows_per_step() * BYTES_PER_ROW)
            + Bytes::from(tokens * Batch::BYTES_PER_TOKEN)
            + Bytes::from(self.sampler.map_or(0, |sampler| sampler.cutoff_len * BYTES_PER_CALLED_TOKEN));
        let tokenizer = self.blueprint.tokenizer_bytes;
        let (last, allowance, host) = match self.target {
            DeviceKind::Cpu => {
                let threads = Bytes::from(Cpu::workspace_bytes(self.threads) + self.threads * BYTES_PER_THREAD);
                parts.extend([("threads", threads), ("tokenizer", tokenizer), ("dataset rows", rows)]);
                if self.offloads_to_memory && layout.offload > 0 {
                    parts.push(("offload in tmpfs", Bytes::from(layout.offload)));
                }
                ("process", PROCESS_ALLOWANCE, Bytes::ZERO)
            }
            DeviceKind::Cuda => {
                parts.push(("workspace", Bytes::from(Cuda::WORKSPACE_BYTES)));
                let mut host = PROCESS_ALLOWANCE + CUDA_LIBRARIES + tokenizer + rows;
                if self.settings.train.devices > 1 {
                    parts.push(("NCCL", NCCL[0]));
                    host += NCCL[1];
                }
                let tables = Bytes::from(layout.offload / PINNED_PER_TABLE_BYTE);
                ("CUDA context", CUDA_CONTEXT + tables, host + Bytes::from(Cuda::PINNED_BYTES + layout.offload))
            }
        };
        let counted: Bytes = parts.iter().map(|(_, bytes)| *bytes).sum();
        parts.push((last, Bytes::mib((counted + allowance).ceil_mib()) - counted));
        (
            parts.into_iter().map(|(name, bytes)| Part { name: name.to_owned(), bytes }).collect(),
            Bytes::mib(host.ceil_mib()),
        )
    }

    /// Recomputes every layer, for one row of `cutoff_len`.
    pub(crate) fn leanest(&mut self) -> Result<Candidate> {
        self.measure(self.strategy(1, 0, tuning(self.target).chunks[0]), 1)
    }

    /// The leanest first, and then all that are worth trying up to `ceiling`.
    pub(crate) fn survey(&mut self, ceiling: Bytes) -> Result<Vec<Candidate>> {
        let Tuning { chunks: all_chunks, enough_tokens, .. } = tuning(self.target);
        let (layers, rows_at_hand) = match self.settings.trains() {
            false => (0, usize::MAX),
            true => (
                self.blueprint.model.config.layers(),
                (self.settings.train.per_device_batch_size * self.settings.train.gradient_accumulation_steps) as usize,
            ),
        };
        let most_rows = (enough_tokens / self.settings.data.cutoff_len).clamp(1, rows_at_hand);
        let mut found = vec![self.leanest()?];
        for rows in (0..=most_rows.next_power_of_two().ilog2()).map(|doublings| most_rows.min(1 << doublings)) {
            for chunks in all_chunks {
                for kept_layers in (0..layers).step_by(layers.div_ceil(KEEP_LEVELS).max(1)).chain([layers]) {
                    match self.measure(self.strategy(rows, kept_layers, chunks), 1)? {
                        candidate if candidate.offer.bytes <= ceiling => found.push(candidate),
                        _ => break,
                    }
                }
            }
        }
        let fastest = found.iter().min_by(|a, b| a.offer.cost.total_cmp(&b.offer.cost)).map(|fastest| fastest.strategy);
        if let (Some(fastest), Some(sampler)) = (fastest, self.sampler) {
            // Training's room is sampling's too, so only a cache that outgrows it makes a new plan.
            let mut gain = 1.0;
            let room = self.measure(fastest, 1)?.layout.stack - self.loaded.stack;
            for sequences in SAMPLED_TOGETHER {
                if sampler.bytes(&self.learner.decoder, sequences).map_err(device_error)? > room {
                    let mut wider = self.measure(fastest, sequences)?;
                    gain *= SAMPLING_GAIN;
                    wider.offer.cost *= gain;
                    found.extend((wider.offer.bytes <= ceiling).then_some(wider));
                }
            }
        }
        Ok(found)
    }

    /// From leanest to fastest, each both larger and faster than the one before.
    /// Only the first may be above `ceiling`. A run that resumes counts any plan as slow that would round
    /// differently from its `earlier` one.
    pub fn candidates(&mut self, ceiling: Bytes, earlier: Option<Strategy>) -> Result<Vec<Candidate>> {
        let mut found = self.survey(ceiling)?;
        let rounds_differently =
            |candidate: &&mut Candidate| earlier.is_some_and(|own| !own.rounds_like(&candidate.strategy));
        found.iter_mut().filter(rounds_differently).for_each(|candidate| candidate.offer.cost *= 1e6);
        found.sort_by(|a, b| a.offer.bytes.cmp(&b.offer.bytes).then(a.offer.cost.total_cmp(&b.offer.cost)));
        found.dedup_by(|larger, kept| larger.offer.cost >= kept.offer.cost);
        Ok(found)
    }

    /// Describes the candidate that was `chosen`, or the leanest with advice if none was.
    pub fn report(
        &mut self,
        candidates: &[Candidate],
        chosen: Option<usize>,
        room: AvailableMemory,
    ) -> Result<PlanReport> {
        let shown = &candidates[chosen.unwrap_or(0)];
        Ok(PlanReport {
            fits: chosen.is_some(),
            device: String::new(),
            host_bytes: shown.offer.host_bytes,
            disk_bytes: shown.offer.disk_bytes,
            obstacle: None,
            dataset_note: self.blueprint.reading.note.clone(),
            planned_bytes: shown.offer.bytes,
            leanest_bytes: candidates[0].offer.bytes,
            available_bytes: room.device,
            parameters: self.learner.decoder.parameters,
            trainable_parameters: self.learner.adapter.parameters(),
            layers: self.blueprint.model.config.layers(),
            parts: shown.parts.clone(),
            strategy: shown.strategy,
            advice: if chosen.is_some() { Vec::new() } else { self.advice(room)? },
        })
    }

    pub(crate) fn adapter(&self) -> &Adapter {
        &self.learner.adapter
    }

    /// What the user must be told of the model and the adapter.
    pub(crate) fn notice(&self) -> Vec<String> {
        self.blueprint.notices(self.settings, &self.learner.adapter)
    }

    fn advice(&self, room: AvailableMemory) -> Result<Vec<Advice>> {
        let rank = self.blueprint.adapter.is_none().then_some(self.learner.adapter.spec.rank);
        advise(self.settings, rank, room, |settings| {
            Ok(Planner::new(self.blueprint, settings, self.target, self.threads)?.leanest()?.offer)
        })
    }
}
