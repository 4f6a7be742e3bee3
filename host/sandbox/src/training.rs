//! The host's side of the WIT's `training` interface. Each call goes to the broker's `Trainer`, which checks it.

use fthost_broker::{CALL_LIMITS, Trainer};
use fthost_types::{Error, Reason};
use serde_json::json;
use wasmtime::Result;
use wasmtime::component::Resource;

use crate::bindings::training::{
    self, Adamw, Completion, Example, LossReport, PreferencePair, Rollout, Row, Scores, SoftExample, TokenScores,
};
use crate::convert::{CallResult, list_from_guest, list_to_guest, to_guest};
use crate::host_state::HostState;
use crate::limits::MAX_OPEN_TRAINERS;

type TrainerHandle = Resource<Trainer>;

impl training::Host for HostState {}

impl training::HostTrainer for HostState {
    async fn open(&mut self, config: String) -> CallResult<TrainerHandle> {
        if self.open_trainers == MAX_OPEN_TRAINERS {
            let message = format!(
                "the experiment holds {MAX_OPEN_TRAINERS} trainers, which is the limit; drop those that it is done with"
            );
            return Ok(Err(Error::failed(Reason::TooManyTrainers, message).into()));
        }
        Ok(match self.broker.open(config).await {
            Ok(trainer) => {
                self.open_trainers += 1;
                Ok(self.table.push(trainer)?)
            }
            Err(error) => Err(error.into()),
        })
    }

    async fn info(&mut self, trainer: TrainerHandle) -> Result<String> {
        let mut info = json!(self.table.get(&trainer)?.info());
        info["limits"] = json!(CALL_LIMITS);
        Ok(info.to_string())
    }

    async fn reset(&mut self, trainer: TrainerHandle, config: String) -> CallResult<()> {
        to_guest(self.table.get_mut(&trainer)?.reset(config).await)
    }

    async fn encode(&mut self, trainer: TrainerHandle, text: String) -> CallResult<Vec<u32>> {
        to_guest(self.table.get(&trainer)?.encode(text).await)
    }

    async fn decode(&mut self, trainer: TrainerHandle, tokens: Vec<u32>) -> CallResult<String> {
        to_guest(self.table.get(&trainer)?.decode(tokens).await)
    }

    async fn encode_chat(&mut self, trainer: TrainerHandle, chat: String) -> CallResult<Row> {
        to_guest(self.table.get(&trainer)?.encode_chat(chat).await)
    }

    async fn examples(
        &mut self,
        trainer: TrainerHandle,
        split: String,
        start: u64,
        count: u32,
    ) -> CallResult<Vec<Row>> {
        list_to_guest(self.table.get(&trainer)?.examples(&split, start, count).await)
    }

    async fn log_probs(
        &mut self,
        trainer: TrainerHandle,
        batch: Vec<Example>,
        options: String,
    ) -> CallResult<Vec<Scores>> {
        list_to_guest(self.table.get(&trainer)?.log_probs(list_from_guest(batch), &options).await)
    }

    async fn score_tokens(
        &mut self,
        trainer: TrainerHandle,
        sequences: Vec<Vec<u32>>,
        options: String,
    ) -> CallResult<Vec<TokenScores>> {
        list_to_guest(self.table.get(&trainer)?.score_tokens(sequences, &options).await)
    }

    async fn score_targets(
        &mut self,
        trainer: TrainerHandle,
        batch: Vec<SoftExample>,
        options: String,
    ) -> CallResult<Vec<Scores>> {
        list_to_guest(self.table.get(&trainer)?.score_targets(list_from_guest(batch), &options).await)
    }

    async fn rewards(
        &mut self,
        trainer: TrainerHandle,
        sequences: Vec<Vec<u32>>,
        options: String,
    ) -> CallResult<Vec<f32>> {
        to_guest(self.table.get(&trainer)?.rewards(sequences, &options).await)
    }

    async fn forward_backward(
        &mut self,
        trainer: TrainerHandle,
        batch: Vec<Example>,
        options: String,
    ) -> CallResult<Vec<Scores>> {
        list_to_guest(self.table.get(&trainer)?.forward_backward(list_from_guest(batch), &options).await)
    }

    async fn forward_backward_targets(
        &mut self,
        trainer: TrainerHandle,
        batch: Vec<SoftExample>,
        options: String,
    ) -> CallResult<Vec<Scores>> {
        list_to_guest(self.table.get(&trainer)?.forward_backward_targets(list_from_guest(batch), &options).await)
    }

    async fn dpo(
        &mut self,
        trainer: TrainerHandle,
        pairs: Vec<PreferencePair>,
        reference_log_probs: Vec<f64>,
        options: String,
    ) -> CallResult<LossReport> {
        to_guest(self.table.get(&trainer)?.dpo(list_from_guest(pairs), reference_log_probs, &options).await)
    }

    async fn policy_gradient(
        &mut self,
        trainer: TrainerHandle,
        batch: Vec<Rollout>,
        options: String,
    ) -> CallResult<LossReport> {
        to_guest(self.table.get(&trainer)?.policy_gradient(list_from_guest(batch), &options).await)
    }

    async fn optim_step(&mut self, trainer: TrainerHandle, settings: Adamw) -> CallResult<f64> {
        to_guest(self.table.get_mut(&trainer)?.optim_step(settings.into()).await)
    }

    async fn discard_gradient(&mut self, trainer: TrainerHandle) -> Result<()> {
        self.table.get(&trainer)?.discard_gradient().await;
        Ok(())
    }

    async fn sample(
        &mut self,
        trainer: TrainerHandle,
        prompts: Vec<Vec<u32>>,
        options: String,
    ) -> CallResult<Vec<Completion>> {
        list_to_guest(self.table.get(&trainer)?.sample(prompts, &options).await)
    }

    async fn snapshot(&mut self, trainer: TrainerHandle, name: String) -> CallResult<()> {
        to_guest(self.table.get_mut(&trainer)?.snapshot(name).await)
    }

    async fn drop_snapshot(&mut self, trainer: TrainerHandle, name: String) -> CallResult<()> {
        to_guest(self.table.get_mut(&trainer)?.drop_snapshot(&name).await)
    }

    async fn log(&mut self, trainer: TrainerHandle, entry: String) -> CallResult<()> {
        to_guest(self.table.get(&trainer)?.log(&entry).await)
    }

    async fn save(&mut self, trainer: TrainerHandle, dir: String) -> CallResult<()> {
        to_guest(self.table.get(&trainer)?.save(dir).await)
    }

    async fn load(&mut self, trainer: TrainerHandle, dir: String) -> CallResult<()> {
        to_guest(self.table.get_mut(&trainer)?.load(dir).await)
    }

    async fn drop(&mut self, trainer: TrainerHandle) -> Result<()> {
        let trainer = self.table.delete(trainer)?;
        self.open_trainers -= 1;
        trainer.close().await;
        Ok(())
    }
}
