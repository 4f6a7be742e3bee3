//! The `training` interface.

use fthost_broker::{CALL_LIMITS, Trainer};
use fthost_types::{Error, Reason, WeightedExample};
use serde_json::json;
use wasmtime::Result;
use wasmtime::component::Resource;

use crate::HostState;
use crate::bindings::training::{self, Adamw, Completion, Example, Row, Scores};
use crate::convert::{CallResult, all, answer};
use crate::limits::MAX_OPEN_TRAINERS;

type Handle = Resource<Trainer>;

fn weighted(batch: Vec<Example>) -> Vec<WeightedExample> {
    batch.into_iter().map(|Example { tokens, weights }| WeightedExample { tokens, weights }).collect()
}

impl training::Host for HostState {}

impl training::HostTrainer for HostState {
    async fn open(&mut self, config: String) -> CallResult<Handle> {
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

    async fn info(&mut self, trainer: Handle) -> Result<String> {
        let mut info = json!(self.table.get(&trainer)?.info());
        info["limits"] = json!(CALL_LIMITS);
        Ok(info.to_string())
    }

    async fn reset(&mut self, trainer: Handle, config: String) -> CallResult<()> {
        answer(self.table.get_mut(&trainer)?.reset(config).await)
    }

    async fn encode(&mut self, trainer: Handle, text: String) -> CallResult<Vec<u32>> {
        answer(self.table.get(&trainer)?.encode(text).await)
    }

    async fn decode(&mut self, trainer: Handle, tokens: Vec<u32>) -> CallResult<String> {
        answer(self.table.get(&trainer)?.decode(tokens).await)
    }

    async fn encode_chat(&mut self, trainer: Handle, chat: String) -> CallResult<Row> {
        answer(self.table.get(&trainer)?.encode_chat(chat).await)
    }

    async fn examples(&mut self, trainer: Handle, split: String, start: u64, count: u32) -> CallResult<Vec<Row>> {
        all(self.table.get(&trainer)?.examples(&split, start, count).await)
    }

    async fn log_probs(&mut self, trainer: Handle, batch: Vec<Example>, options: String) -> CallResult<Vec<Scores>> {
        all(self.table.get(&trainer)?.log_probs(weighted(batch), &options).await)
    }

    async fn forward_backward(
        &mut self,
        trainer: Handle,
        batch: Vec<Example>,
        options: String,
    ) -> CallResult<Vec<Scores>> {
        all(self.table.get(&trainer)?.forward_backward(weighted(batch), &options).await)
    }

    async fn optim_step(&mut self, trainer: Handle, settings: Adamw) -> CallResult<f64> {
        answer(self.table.get_mut(&trainer)?.optim_step(settings.into()).await)
    }

    async fn discard_gradient(&mut self, trainer: Handle) -> Result<()> {
        self.table.get(&trainer)?.discard_gradient().await;
        Ok(())
    }

    async fn sample(
        &mut self,
        trainer: Handle,
        prompts: Vec<Vec<u32>>,
        options: String,
    ) -> CallResult<Vec<Completion>> {
        all(self.table.get(&trainer)?.sample(prompts, &options).await)
    }

    async fn log(&mut self, trainer: Handle, entry: String) -> CallResult<()> {
        answer(self.table.get(&trainer)?.log(&entry).await)
    }

    async fn save(&mut self, trainer: Handle, dir: String) -> CallResult<()> {
        answer(self.table.get(&trainer)?.save(dir).await)
    }

    async fn load(&mut self, trainer: Handle, dir: String) -> CallResult<()> {
        answer(self.table.get_mut(&trainer)?.load(dir).await)
    }

    async fn drop(&mut self, trainer: Handle) -> Result<()> {
        let trainer = self.table.delete(trainer)?;
        self.open_trainers -= 1;
        trainer.close().await;
        Ok(())
    }
}
