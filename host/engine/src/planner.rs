//! Finds the ways to run a workload, and the exact memory of each, by running the real code on the `DryRun` backend.

mod measure;

use fthost_backend::{Costs, Device, DryRun, Layout};
use fthost_model::{BaseModel, HeadOutput, Model, Noise, Storage, device_error};
use fthost_types::{Bytes, DeviceKind, Offer, Part, PlanReport, Policy, Result, Strategy};

use crate::memory_breakdown::Environment;
use crate::sampler::{MAX_WIDTH, Sampler};
use crate::train_state::TrainState;
use crate::tuning::TuningMethod;

/// Gradient checkpointing is tried with up to this many different counts of layers that keep their activations.
const CHECKPOINTING_LEVELS: usize = 16;
/// The larger plans of a workload that samples have room for at least this many sequences of `cutoff_len` at once.
/// The largest has room for [`Workload::sampling_width`].
const SAMPLING_WIDTHS: [usize; 10] = [2, 4, 8, 16, 32, 48, 64, 96, 128, 192];
/// Each wider sampling plan counts as having this share of the cost of the one before it.
const WIDER_SAMPLING_COST: f64 = 0.9;
/// A resumed run multiplies the cost of a plan by this if the plan would change the run's rounding.
const OTHER_ROUNDING_COST: f64 = 1e6;

/// What a client will ask of its engine.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub base: &'a BaseModel,
    pub storage: Storage,
    pub tuning: &'a dyn TuningMethod,
    /// The most tokens in a row.
    pub cutoff_len: usize,
    /// The rows that one rank has in an optimizer step. A micro-batch with room for more would be no faster.
    pub rows_per_rank: usize,
    /// Whether the client takes optimizer steps.
    pub trains: bool,
    /// The randomness of the passes that train.
    pub noise: Noise,
    /// The output that the client's [`GroupObjective`](crate::GroupObjective) reads, if it may use one.
    pub group_output: Option<HeadOutput>,
    /// Whether the client may sample, score under any [`Policy`], and ask for several ids at each token.
    pub samples: bool,
    /// A client may also sample under [`Policy::Current`] alone, with this many new tokens after a prompt of `cutoff_len`.
    pub new_tokens_past_cutoff: Option<usize>,
    /// No plan reserves a cache for more sequences of full length than this. More may still run at once, if they fit.
    pub sampling_width: usize,
}

impl Workload<'_> {
    /// The most tokens in a prompt together with its completion.
    fn sampled_len(&self) -> usize {
        self.cutoff_len + self.new_tokens_past_cutoff.unwrap_or(0)
    }
}

/// One way to run a workload, with its exact arena.
#[derive(Clone, Debug)]
pub struct Plan {
    pub strategy: Strategy,
    pub layout: Layout,
    pub offer: Offer,
    /// The tokens of prompts and completions that the client may gather for one request to sample. The plan has host
    /// memory for them, on top of the client's own [`Environment::data_bytes`].
    pub queued_tokens: usize,
    /// The plan of a reference model that runs before the workload's own model is loaded, if there is one. Its arena
    /// fits inside this plan's, though with regions of other sizes.
    pub reference: Option<Box<Plan>>,
    pub(crate) trains: bool,
    pub(crate) noise: Noise,
    pub(crate) sampler: Option<Sampler>,
    parts: Vec<Part>,
}

/// How many tokens the MLP and the loss work on at a time.
#[derive(Clone, Copy)]
struct ChunkTokens {
    mlp: usize,
    loss: usize,
}

/// What is worth trying on a kind of device.
struct SearchSpace {
    costs: Costs,
    small_chunks: ChunkTokens,
    large_chunks: ChunkTokens,
    /// A micro-batch of more tokens than this is no faster.
    saturating_tokens: usize,
}

impl SearchSpace {
    fn of(device_kind: DeviceKind) -> Self {
        match device_kind {
            DeviceKind::Cpu => Self {
                costs: Costs::CPU,
                small_chunks: ChunkTokens { mlp: 512, loss: 128 },
                large_chunks: ChunkTokens { mlp: 2048, loss: 512 },
                saturating_tokens: 4096,
            },
            DeviceKind::Cuda => Self {
                costs: Costs::CUDA,
                small_chunks: ChunkTokens { mlp: 1024, loss: 512 },
                large_chunks: ChunkTokens { mlp: 8192, loss: 2048 },
                saturating_tokens: 16_384,
            },
        }
    }
}

pub struct Planner<'a> {
    workload: Workload<'a>,
    environment: Environment,
    space: SearchSpace,
    device: Device<DryRun>,
    model: Model,
    state: TrainState<'a>,
    /// The part of the arena that stays in use between calls: the model and the train state.
    resident: Layout,
    sampler: Option<Sampler>,
    reference: Option<Box<Planner<'a>>>,
}

impl<'a> Planner<'a> {
    /// This reads the headers of the model's tensors, and none of their values.
    pub fn new(workload: Workload<'a>, environment: Environment) -> Result<Self> {
        let space = SearchSpace::of(environment.device_kind);
        let mut device = DryRun::device(space.costs);
        let model = Model::load(&mut device, workload.base, workload.storage)?;
        let state = TrainState::push(&mut device, &model, workload.tuning, workload.trains)?;
        let resident = device.used();
        let mut planner =
            Self { workload, environment, space, device, model, state, resident, sampler: None, reference: None };
        if workload.samples || workload.new_tokens_past_cutoff.is_some() {
            let strategy = planner.leanest_strategy();
            let Self { device, model, state, .. } = &mut planner;
            let sampler = state.with_policy(device, model, Policy::Current, |device, bindings| {
                Sampler::measure(device, model, bindings, strategy, workload.sampled_len()).map_err(device_error)
            })?;
            planner.sampler = Some(sampler);
        }
        Ok(planner)
    }

    /// Makes every plan cover a `reference` workload too, which has the arena to itself before this one starts. Both get
    /// the same strategy, so a run that resumes with its earlier strategy scores to the same bits.
    pub fn with_reference(self, reference: Workload<'a>) -> Result<Self> {
        Ok(Self { reference: Some(Box::new(Self::new(reference, self.environment)?)), ..self })
    }

    /// The leanest plan takes one row at a time, and recomputes every layer in the backward pass.
    pub fn leanest(&mut self) -> Result<Plan> {
        self.measure(self.leanest_strategy(), 1)
    }

    /// Returns the plans from leanest to fastest, each both larger and faster than the one before. Only the first may
    /// be above `ceiling`. A run that resumes gives its `earlier` strategy, and so prefers to keep its bits.
    pub fn frontier(&mut self, ceiling: Bytes, earlier: Option<Strategy>) -> Result<Vec<Plan>> {
        let mut plans = self.all_plans(ceiling)?;
        for plan in &mut plans {
            if earlier.is_some_and(|earlier| !earlier.is_bitwise_equivalent(&plan.strategy)) {
                plan.offer.cost *= OTHER_ROUNDING_COST;
            }
        }
        plans.sort_by(|a, b| a.offer.bytes.cmp(&b.offer.bytes).then(a.offer.cost.total_cmp(&b.offer.cost)));
        plans.dedup_by(|larger, kept| larger.offer.cost >= kept.offer.cost);
        Ok(plans)
    }

    /// Returns the leanest plan, followed by every plan up to `ceiling` that is worth trying.
    pub fn all_plans(&mut self, ceiling: Bytes) -> Result<Vec<Plan>> {
        let mut plans = vec![self.leanest()?];
        for rows in self.micro_batch_sizes() {
            for chunks in self.chunk_sizes(rows) {
                for kept_layers in self.kept_layer_counts() {
                    let plan = self.measure(self.strategy(rows, kept_layers, chunks), 1)?;
                    if plan.offer.bytes > ceiling {
                        break;
                    }
                    plans.push(plan);
                }
            }
        }
        if let Some(fastest) = plans.iter().min_by(|a, b| a.offer.cost.total_cmp(&b.offer.cost)) {
            let wider = self.wider_sampling_plans(fastest.strategy, ceiling)?;
            // A wider plan takes more of the host's memory, so it may not displace the leanest by a tie on the device.
            let leanest_bytes = plans[0].offer.bytes;
            plans.extend(wider.into_iter().filter(|plan| plan.offer.bytes > leanest_bytes));
        }
        Ok(plans)
    }

    /// Describes `plan`. The caller fills in what only it knows: the device, what is available, and any advice.
    pub fn report(&self, plan: &Plan, leanest: &Plan) -> PlanReport {
        PlanReport {
            planned_bytes: plan.offer.bytes,
            leanest_bytes: leanest.offer.bytes,
            host_bytes: plan.offer.host_bytes,
            disk_bytes: plan.offer.disk_bytes,
            parameters: self.model.parameters,
            trainable_parameters: self.state.params.count(),
            layers: self.workload.base.spec.layers(),
            parts: plan.parts.clone(),
            strategy: plan.strategy,
            ..PlanReport::default()
        }
    }

    /// The numbers of full rows to try in a micro-batch: powers of two, and then the most that are of any use.
    fn micro_batch_sizes(&self) -> Vec<usize> {
        let rows_at_hand = if self.workload.trains { self.workload.rows_per_rank } else { usize::MAX };
        let most = (self.space.saturating_tokens / self.workload.cutoff_len).clamp(1, rows_at_hand);
        (0..=most.next_power_of_two().ilog2()).map(|doublings| most.min(1 << doublings)).collect()
    }

    /// The sizes of chunks to try in a micro-batch of `rows`. Each routed expert gets only a small share of a chunk's
    /// tokens, so with experts it may pay to take the whole micro-batch at once.
    fn chunk_sizes(&self, rows: usize) -> Vec<ChunkTokens> {
        let SearchSpace { small_chunks, large_chunks, saturating_tokens, .. } = self.space;
        let mut sizes = vec![small_chunks, large_chunks];
        if self.model.has_routed_experts() && rows * self.workload.cutoff_len > large_chunks.mlp {
            sizes.push(ChunkTokens { mlp: saturating_tokens, ..large_chunks });
        }
        sizes
    }

    /// The numbers of layers to try that keep their activations, from none to all. Only training has a backward pass.
    fn kept_layer_counts(&self) -> Vec<usize> {
        let layers = if self.workload.trains { self.workload.base.spec.layers() } else { 0 };
        let step = layers.div_ceil(CHECKPOINTING_LEVELS).max(1);
        (0..layers).step_by(step).chain([layers]).collect()
    }

    /// Returns a plan for each sampling width up to `ceiling`. Sampling reuses the memory of training's activations, so
    /// the arena grows only once the cache outgrows them.
    fn wider_sampling_plans(&mut self, strategy: Strategy, ceiling: Bytes) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        if self.sampler.is_none() {
            return Ok(plans);
        }
        let mut cost_factor = 1.0;
        let widest = self.workload.sampling_width.min(MAX_WIDTH);
        let narrower = SAMPLING_WIDTHS.into_iter().filter(|width| *width < widest);
        for sequences in narrower.chain((widest > 1).then_some(widest)) {
            let mut plan = self.measure(strategy, sequences)?;
            if plan.offer.bytes > ceiling {
                break;
            }
            cost_factor *= WIDER_SAMPLING_COST;
            plan.offer.cost *= cost_factor;
            plans.push(plan);
        }
        Ok(plans)
    }

    fn leanest_strategy(&self) -> Strategy {
        self.strategy(1, 0, self.space.small_chunks)
    }

    fn strategy(&self, rows: usize, kept_layers: usize, chunks: ChunkTokens) -> Strategy {
        let tokens = rows * self.workload.cutoff_len;
        // Chunks grow with a very long row, since they cost next to nothing beside its other buffers.
        Strategy {
            micro_batch_tokens: tokens,
            kept_layers,
            mlp_chunk_tokens: chunks.mlp.max(tokens / 64).min(tokens),
            loss_chunk_tokens: chunks.loss.max(tokens / 256).min(tokens),
        }
    }
}
