//! A trainer: a worker that keeps its model, and answers a guest's calls one at a time.

mod diary;
mod opening;
mod scoring;
mod storing;

use std::rc::Rc;

use fthost_backend::Device;
use fthost_data::Tokenizer;
use fthost_files::Files;
use fthost_model::{Model, device_error};
use fthost_protocol::{Call, FromWorker, Job, Reply, ToWorker, TrainerInfo};
use fthost_types::{Completion, PlanReport, Reason, Result, SamplingOptions, Split};

use self::diary::Diary;
use self::opening::Opening;
use crate::blueprint::storage;
use crate::link::{Link, out_of_turn};
use crate::sampler::Request;
use crate::team::ProcessGroup;
use crate::{Candidate, ModelFiles, TrainState, devices};

/// About the most bytes of rows in one reply.
const ROWS_AT_ONCE: usize = 1 << 20;

/// What lasts for as long as the worker does.
pub struct Host<'a> {
    pub link: &'a Link,
    pub team: &'a ProcessGroup<'a>,
    pub job: &'a Job,
    pub files: &'a Files,
    pub granted: &'a Candidate,
    pub plan: &'a PlanReport,
}

/// What `reset` replaces.
struct Session<'a> {
    host: &'a Host<'a>,
    tokenizer: &'a Rc<Tokenizer>,
    opening: Opening,
    learner: TrainState,
    /// The updates so far. Unlike the optimizer's own count, it goes on from an adapter that was saved without that.
    step: u64,
    /// The rows in the pending gradient.
    pending_rows: u64,
    /// The calls of `sample` that had no seed.
    sample_calls: u64,
    diary: Option<Diary>,
}

impl Host<'_> {
    /// It returns only if the trainer cannot go on.
    pub fn serve(&self, settings: fthost_config::Settings, blueprint: ModelFiles) -> Result<FromWorker> {
        let device = devices::commit(self.job, self.granted, self.link, self.team)?;
        let tokenizer = &Rc::new(blueprint.tokenizer()?);
        let mut opening = Opening::new(self, tokenizer, settings, blueprint, self.granted.clone())?;
        opening.blueprint.model.check_tie()?;
        let mut decoder = Model::load(device, &opening.blueprint.model, storage(&opening.settings.model))?;
        self.link.outbox.notices(opening.blueprint.unused(&decoder));
        self.team.agree("weights", format!("{:016x}", decoder.weights_hash))?;
        loop {
            (decoder, opening) = device.scope(|device| {
                let learner = TrainState::new(device, decoder, &opening.blueprint, &opening.settings)?;
                opening.blueprint.check_adapter(&learner.adapter)?;
                let step = 0;
                let pending_rows = 0;
                let sample_calls = 0;
                let diary = None;
                Session { host: self, tokenizer, opening, learner, step, pending_rows, sample_calls, diary }
                    .serve(device)
            })?;
        }
    }
}

impl Session<'_> {
    /// Answers calls until a `reset` has been accepted.
    fn serve(mut self, device: &mut Device) -> Result<(Model, Opening)> {
        let link = self.host.link;
        let mut reply: Result<Reply> = Ok(Reply::Info(self.info()));
        loop {
            link.outbox.notices(device.take_notices());
            match reply {
                // Only the process's end clears a device's fault.
                Err(error) if error.reason == Reason::Device => return Err(error),
                reply => link.outbox.send(&FromWorker::Reply(reply)),
            }
            reply = match link.receive()? {
                ToWorker::Call(Call::Reset(config)) => match self.opening.reopen(self.host, self.tokenizer, &config) {
                    Ok(next) => match self.close_diary() {
                        Ok(()) => return Ok((self.learner.decoder, next)),
                        Err(error) => Err(error),
                    },
                    Err(error) => Err(error),
                },
                ToWorker::Call(call) => self.answer(device, call),
                _ => return Err(out_of_turn()),
            };
        }
    }

    fn answer(&mut self, device: &mut Device, call: Call) -> Result<Reply> {
        Ok(match call {
            Call::Encode(text) => Reply::Tokens(self.tokenizer.ids(&text)?),
            Call::Decode(tokens) => Reply::Text(self.tokenizer.decode(&tokens)?),
            Call::EncodeChat(chat) => {
                let encoder = self.opening.encoder()?;
                let row = encoder.encode_chat(&chat)?;
                self.host.link.outbox.notices(encoder.take_notices());
                Reply::Rows(vec![row])
            }
            Call::Examples { split, start, count } => self.examples(split, start, count)?,
            Call::LogProbs { batch, temperature, policy } => {
                Reply::Scores(self.log_probs(device, &batch, temperature, policy)?)
            }
            Call::ForwardBackward { batch, temperature } => {
                Reply::Scores(self.forward_backward(device, &batch, temperature)?)
            }
            Call::OptimStep(update) => {
                Reply::Stepped { norm: self.optim_step(device, update)?.into(), step: self.step }
            }
            Call::DiscardGradient => self.discard_gradient(device).map(|()| Reply::Done)?,
            Call::Sample { prompts, first, options } => {
                Reply::Completions(self.sample(device, &prompts, first, &options)?)
            }
            Call::Log(metrics) => self.log(metrics).map(|()| Reply::Done)?,
            Call::Save(dir) => self.save(device, dir.as_ref()).map(|()| Reply::Done)?,
            Call::Load(dir) => self.load(device, dir.as_ref()).map(|()| Reply::Info(self.info()))?,
            Call::Close | Call::Reset(_) => self.close_diary().map(|()| Reply::Done)?,
        })
    }

    fn info(&self) -> TrainerInfo {
        let Opening { settings, examples, .. } = &self.opening;
        let vocab_size = self.learner.decoder.vocab_size();
        let mut stop_token_ids = self
            .opening
            .encoder()
            .map_or_else(|_| self.tokenizer.eos.into_iter().collect(), |encoder| encoder.stop_ids());
        stop_token_ids.retain(|id| (*id as usize) < vocab_size);
        TrainerInfo {
            step: self.step,
            cutoff_len: settings.data.cutoff_len,
            vocab_size,
            bos_token_id: self.tokenizer.bos,
            stop_token_ids,
            rows: examples.rows(),
            planned_bytes: self.host.plan.planned_bytes,
            device: self.host.plan.device.clone(),
            trainable: settings.trains(),
        }
    }

    fn examples(&self, split: Split, start: u64, count: usize) -> Result<Reply> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        while rows.len() < count && bytes < ROWS_AT_ONCE {
            let encoder = self.opening.encoder()?;
            let row = self.opening.examples.get(split, start + rows.len() as u64, encoder)?;
            self.host.link.outbox.notices(encoder.take_notices());
            bytes += row.bytes();
            rows.push(row);
        }
        Ok(Reply::Rows(rows))
    }

    fn sample(
        &mut self,
        device: &mut Device,
        prompts: &[Vec<u32>],
        first: usize,
        options: &SamplingOptions,
    ) -> Result<Vec<Completion>> {
        self.sample_calls += u64::from(first == 0 && options.seed.is_none());
        let Opening { settings, blueprint, candidate, .. } = &self.opening;
        let request = Request {
            prompts,
            options,
            stream: options.seed.map_or([settings.train.seed, self.sample_calls], |seed| [seed, 0]),
            first,
            outbox: &self.host.link.outbox,
            rank_info: self.host.team.rank_info,
            tokenizer: self.tokenizer,
            allowed: self.tokenizer.id_count().min(self.learner.decoder.vocab_size()),
        };
        let sampler = candidate.sampler.ok_or_else(|| device_error(fthost_backend::Error::ArenaFull))?;
        self.learner
            .under(device, blueprint, options.policy, |device, decoder| sampler.sample(device, decoder, &request))
    }
}
