//! A guest's trainer: a worker that keeps its model loaded, and answers the guest's calls one at a time.
//!
//! With several ranks, the broker sends each call to all of them, and merges their replies.

mod config;
mod logging;
mod losses;
mod predictions;
mod sampling;
mod saving;
mod snapshots;

use std::convert::Infallible;
use std::rc::Rc;

use fthost_config::Settings;
use fthost_engine::{Engine, Plan, ScoredRows, TokenWeights, TrainPass};
use fthost_protocol::{Call, FromWorker, Reply, ToWorker, TrainerInfo};
use fthost_types::{AdamWConfig, Error, PlanReport, Reason, Result, Split, WeightedExample};

use self::config::{TrainerConfig, TrainerContext};
use self::logging::TrainerLog;
use self::predictions::scores_reply;
use self::sampling::SampleQueue;
use self::snapshots::Snapshots;
use crate::context::JobContext;
use crate::link::unexpected_message;
use crate::model_files::ModelFiles;
use crate::planning::storage;

/// A reply to `examples` stops adding rows once it has this many bytes.
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Answers calls until the broker closes the pipe, which ends the process. It returns only if the trainer cannot go on.
pub fn serve(
    worker: &JobContext,
    settings: Settings,
    model_files: ModelFiles,
    granted: &Plan,
    report: &PlanReport,
) -> Result<Infallible> {
    let device = worker.commit_memory(granted, &settings)?;
    let context = &TrainerContext { worker, granted, report, tokenizer: Rc::new(model_files.tokenizer()?) };
    let lora = model_files.lora(&settings)?;
    let mut config = TrainerConfig::new(context, settings, model_files, lora, granted.clone())?;
    let model = worker.load_model(device, &config.model_files, storage(&config.settings.model))?;
    // Each `reset` frees the engine and makes a new one, on the same frozen weights.
    loop {
        config = device.scope(|device| {
            let engine = worker.start_engine(device, &model, &config.model_files, &config.lora, &config.plan)?;
            let trainer = Trainer {
                context,
                config: &config,
                engine,
                seed: config.settings.train.seed,
                step: 0,
                sample_calls: 0,
                sample_queue: SampleQueue::default(),
                snapshots: Snapshots::default(),
                log: None,
            };
            trainer.serve_until_reset()
        })?;
    }
}

/// The state that `reset` replaces.
struct Trainer<'a> {
    context: &'a TrainerContext<'a>,
    config: &'a TrainerConfig,
    engine: Engine<'a>,
    /// The seed of dropout and sampling. `load` replaces the config's seed with the saved one.
    seed: u64,
    /// The optimizer steps so far. Unlike the optimizer's own count, it goes on from an adapter that was saved without
    /// the optimizer's state.
    step: u64,
    /// The number of calls of `sample` that had no seed of their own.
    sample_calls: u64,
    sample_queue: SampleQueue,
    snapshots: Snapshots,
    /// The log is opened by the first call of `log`.
    log: Option<TrainerLog>,
}

impl Trainer<'_> {
    /// Answers calls until a `reset` is accepted, and returns the new config. The next trainer replies to that `reset`.
    fn serve_until_reset(mut self) -> Result<TrainerConfig> {
        let link = self.context.worker.link;
        let mut reply: Result<Reply> = Ok(Reply::Info(self.info()));
        loop {
            link.outbox.notices(self.engine.device().take_notices());
            match reply {
                // Only the end of the process clears a device's fault.
                Err(error) if error.reason == Reason::Device => return Err(error),
                reply => link.outbox.send(&FromWorker::Reply(reply)),
            }
            reply = match link.receive()? {
                ToWorker::Call(Call::Reset(text)) => match self.prepare_reset(&text) {
                    Ok(next_config) => return Ok(next_config),
                    Err(error) => Err(error),
                },
                ToWorker::Call(call) => self.answer(call),
                _ => return Err(unexpected_message()),
            };
        }
    }

    fn prepare_reset(&mut self, config_text: &str) -> Result<TrainerConfig> {
        let next_config = self.config.for_reset(self.context, config_text)?;
        self.close_log()?;
        Ok(next_config)
    }

    fn answer(&mut self, call: Call) -> Result<Reply> {
        let tokenizer = &self.context.tokenizer;
        match call {
            Call::Encode(text) => tokenizer.ids(&text).map(Reply::Tokens),
            Call::Decode(tokens) => tokenizer.decode(&tokens).map(Reply::Text),
            Call::EncodeChat(chat) => self.encode_chat(&chat),
            Call::Examples { split, start, count } => self.examples(split, start, count),
            Call::LogProbs { batch, temperature, policy } => {
                let batch = TokenWeights(&batch);
                let log_probs = self.engine.log_probs(&batch, policy, temperature)?;
                Ok(Reply::Scores(batch.per_token(log_probs)))
            }
            Call::ForwardBackward { batch, temperature } => self.forward_backward(&batch, temperature),
            Call::ScoreTokens { rows, top_k, temperature, policy } => {
                self.score_tokens(&rows, top_k, temperature, policy)
            }
            Call::ScoreTargets { rows, targets, temperature, policy } => {
                self.engine.target_log_probs(&ScoredRows(&rows), &targets, policy, temperature).map(scores_reply)
            }
            Call::ForwardBackwardTargets { rows, targets, temperature } => {
                let pass = self.train_pass(temperature);
                self.engine.forward_backward_targets(&ScoredRows(&rows), &targets, pass).map(scores_reply)
            }
            Call::Rewards { sequences, policy } => self.rewards(sequences, policy),
            Call::Dpo { pairs, reference, config, pass } => self.dpo(pairs, &reference, config, pass),
            Call::PolicyGradient { batch, clip, pass } => self.policy_gradient(&batch, clip, pass),
            Call::OptimStep(config) => self.optim_step(config),
            Call::DiscardGradient => self.engine.zero_grad().map(|()| Reply::Done),
            Call::Sample { prompts, first, is_last, options } => self.queue_prompts(prompts, first, is_last, options),
            Call::NextCompletions => self.next_completions(),
            Call::StageSnapshot => self.stage_snapshot(),
            Call::KeepSnapshot(name) => self.keep_snapshot(name),
            Call::DiscardSnapshot => Ok(self.discard_snapshot()),
            Call::DropSnapshot(index) => Ok(self.drop_snapshot(index)),
            Call::Log(entry) => self.log(entry).map(|()| Reply::Done),
            Call::Save(dir) => self.save(dir.as_ref()).map(|()| Reply::Done),
            Call::Load(dir) => self.load(dir.as_ref()).map(|()| Reply::Info(self.info())),
            Call::Close => self.close_log().map(|()| Reply::Done),
            Call::Reset(_) => Err(Error::failed(Reason::Internal, "a reset was taken for an ordinary call")),
        }
    }

    fn info(&self) -> TrainerInfo {
        let TrainerContext { report, tokenizer, .. } = self.context;
        let vocab_size = self.engine.model().vocab_size();
        let mut stop_token_ids = match self.config.encoder() {
            Ok(encoder) => encoder.stop_ids(),
            Err(_) => Vec::from_iter(tokenizer.eos),
        };
        stop_token_ids.retain(|id| (*id as usize) < vocab_size);
        let noise = self.engine.noise();
        TrainerInfo {
            step: self.step,
            cutoff_len: self.config.settings.data.cutoff_len,
            vocab_size,
            bos_token_id: tokenizer.bos,
            stop_token_ids,
            rows: self.config.examples.rows(),
            planned_bytes: report.planned_bytes,
            device: report.device.clone(),
            trainable: self.config.settings.trains(),
            dropout: if noise.dropout { self.config.lora.layout.spec.dropout } else { 0.0 },
            neftune_noise_alpha: noise.neftune_alpha,
            reward_model: self.config.lora.value_head.is_some(),
            snapshots: self.snapshots.names.clone(),
        }
    }

    fn encode_chat(&self, chat: &str) -> Result<Reply> {
        let encoder = self.config.encoder()?;
        let row = encoder.encode_chat(chat)?;
        self.context.worker.outbox().notices(encoder.take_notices());
        Ok(Reply::Rows(vec![row]))
    }

    fn examples(&self, split: Split, start: u64, count: usize) -> Result<Reply> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        while rows.len() < count && bytes < MAX_REPLY_BYTES {
            let encoder = self.config.encoder()?;
            let row = self.config.examples.get(split, start + rows.len() as u64, encoder)?;
            self.context.worker.outbox().notices(encoder.take_notices());
            bytes += row.bytes();
            rows.push(row);
        }
        Ok(Reply::Rows(rows))
    }

    fn train_pass(&self, temperature: f32) -> TrainPass {
        TrainPass { seed: self.seed, step: self.step, temperature, returns_log_probs: true }
    }

    fn forward_backward(&mut self, batch: &[WeightedExample], temperature: f32) -> Result<Reply> {
        let batch = TokenWeights(batch);
        let log_probs = self.engine.forward_backward(&batch, &batch, self.train_pass(temperature))?;
        Ok(Reply::Scores(batch.per_token(log_probs)))
    }

    /// Without a gradient, this takes no step, and so applies no weight decay either.
    fn optim_step(&mut self, config: AdamWConfig) -> Result<Reply> {
        let mut grad_norm = 0.0;
        if self.engine.has_gradient() {
            grad_norm = self.engine.optim_step(config)?.grad_norm;
            if grad_norm.is_finite() {
                self.step += 1;
            }
        }
        Ok(Reply::Stepped { norm: (grad_norm as f32).into(), step: self.step })
    }
}
