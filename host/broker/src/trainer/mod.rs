//! A trainer as its owner sees it: each method checks its arguments, and calls the worker once for each part of them.

mod losses;
mod predictions;
mod snapshots;

use fthost_config::MAX_CONFIG;
use fthost_protocol::{Call, PART_TOKENS, Reply, TrainerInfo};
use fthost_types::{
    AdamWConfig, Completion, EncodedRow, Error, F32Bits, Reason, Result, SamplingOptions, Split, WeightedExample,
};
use tokio::sync::{mpsc, oneshot};

use crate::arguments::{self, CALL_LIMITS, LogProbsOptions, bad_argument};
use crate::errors::{expect_message, unexpected_message};
use crate::run::Run;

/// The lists of a row and of its result take as much of a worker's memory as this many tokens, even when they are
/// empty.
const TOKENS_PER_ROW: usize = 4;

/// A call on its way to the trainer's supervisor.
pub(crate) struct TrainerRequest {
    /// The first request has no call, and only waits for the trainer to open.
    pub call: Option<Call>,
    pub reply_to: oneshot::Sender<Result<Reply>>,
}

/// The owner's handle to a loaded model that answers calls. Dropping it ends the workers, and their supervisor still
/// cleans up.
pub struct Trainer {
    run: Run,
    requests: mpsc::Sender<TrainerRequest>,
    info: TrainerInfo,
}

/// Splits `items` into parts of at most `PART_TOKENS` tokens, so that a worker's memory does not depend on the size of
/// a call. An item that is longer than that is a part by itself.
fn split_into_parts<T>(items: Vec<T>, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter().peekable();
    std::iter::from_fn(move || {
        let mut part = vec![items.next()?];
        let mut total = tokens(&part[0]);
        while let Some(item) = items.next_if(|item| total + tokens(item) <= PART_TOKENS) {
            total += tokens(&item);
            part.push(item);
        }
        Some(part)
    })
}

fn floats(bits: Vec<F32Bits>) -> Vec<f32> {
    bits.into_iter().map(f32::from).collect()
}

impl Trainer {
    /// Waits until the workers of `run` have loaded the model.
    pub(crate) async fn open(run: Run, requests: mpsc::Sender<TrainerRequest>) -> Result<Self> {
        let mut trainer = Self { run, requests, info: TrainerInfo::default() };
        trainer.call_and_update_info(None).await?;
        Ok(trainer)
    }

    /// Sends a call and waits for its reply. If the workers have ended, it returns why, once their memory is back.
    async fn call(&self, call: impl Into<Option<Call>>) -> Result<Reply> {
        let (reply_to, reply) = oneshot::channel();
        let _ = self.requests.send(TrainerRequest { call: call.into(), reply_to }).await;
        match reply.await {
            Ok(reply) => reply,
            Err(_) => Err(self.run.output().await.err().unwrap_or_else(unexpected_message)),
        }
    }

    async fn call_and_update_info(&mut self, call: Option<Call>) -> Result<()> {
        self.info = expect_message!(self.call(call).await?, Reply::Info(info) => info)?;
        Ok(())
    }

    /// Ends the workers now, and returns when nothing of them is left.
    pub async fn close(self) {
        self.run.cancel().await;
    }

    pub fn info(&self) -> &TrainerInfo {
        &self.info
    }

    /// Starts again with a new adapter from `config`, without loading the model again.
    pub async fn reset(&mut self, config: String) -> Result<()> {
        arguments::check_length("the config", &config, MAX_CONFIG.0 as usize)?;
        self.call_and_update_info(Some(Call::Reset(config))).await
    }

    pub async fn encode(&self, text: String) -> Result<Vec<u32>> {
        arguments::check_length("the text", &text, CALL_LIMITS.text_bytes)?;
        expect_message!(self.call(Call::Encode(text)).await?, Reply::Tokens(tokens) => tokens)
    }

    pub async fn decode(&self, tokens: Vec<u32>) -> Result<String> {
        if tokens.len() > CALL_LIMITS.decode_tokens {
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("decode takes at most {} tokens", CALL_LIMITS.decode_tokens),
            ));
        }
        arguments::check_token_ids(&tokens, &self.info)?;
        expect_message!(self.call(Call::Decode(tokens)).await?, Reply::Text(text) => text)
    }

    pub async fn encode_chat(&self, chat: String) -> Result<EncodedRow> {
        arguments::check_length("the chat", &chat, CALL_LIMITS.text_bytes)?;
        let mut rows = expect_message!(self.call(Call::EncodeChat(chat)).await?, Reply::Rows(rows) => rows)?;
        rows.pop().ok_or_else(unexpected_message)
    }

    /// Returns up to `count` tokenized rows of a split of the config's dataset, from row `start` on.
    pub async fn examples(&self, split: &str, start: u64, count: u32) -> Result<Vec<EncodedRow>> {
        let (split, rows) = match split {
            "train" => (Split::Train, self.info.rows.train),
            "eval" => (Split::Eval, self.info.rows.eval),
            other => return Err(bad_argument(format!("split is {other:?}; expected train or eval"))),
        };
        let wanted = rows.saturating_sub(start).min(count.into()) as usize;
        let mut examples = Vec::new();
        let mut bytes = 0;
        while examples.len() < wanted {
            // A reply may hold fewer rows than were asked for.
            let call = Call::Examples { split, start: start + examples.len() as u64, count: wanted - examples.len() };
            for row in expect_message!(self.call(call).await?, Reply::Rows(rows) => rows)? {
                bytes += row.bytes();
                examples.push(row);
            }
            if bytes > CALL_LIMITS.call_bytes {
                let message = format!(
                    "examples: {count} rows are past the limit of one call; ask for fewer than {}",
                    examples.len()
                );
                return Err(Error::invalid(Reason::TooLarge, message));
            }
        }
        Ok(examples)
    }

    /// Makes one `call` for each part of `batch`, and returns the log-probabilities of each example's tokens.
    async fn score(
        &self,
        batch: Vec<WeightedExample>,
        call: impl Fn(Vec<WeightedExample>) -> Call,
    ) -> Result<Vec<Vec<f32>>> {
        arguments::check_batch(&batch, &self.info)?;
        let mut results = Vec::new();
        for part in split_into_parts(batch, |example| example.tokens.len()) {
            let scores = expect_message!(self.call(call(part)).await?, Reply::Scores(scores) => scores)?;
            results.extend(scores.into_iter().map(floats));
        }
        Ok(results)
    }

    pub async fn log_probs(&self, batch: Vec<WeightedExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        let LogProbsOptions { temperature, policy } = arguments::parse_log_probs_options(options, &self.info)?;
        self.score(batch, |batch| Call::LogProbs { batch, temperature, policy }).await
    }

    fn check_trainable(&self) -> Result<()> {
        if !self.info.trainable {
            return Err(bad_argument("the trainer was opened with `do_train: false`, so it has no room for gradients"));
        }
        Ok(())
    }

    /// Adds the batch's gradient to the accumulated one, and returns the log-probabilities of its tokens.
    pub async fn forward_backward(&self, batch: Vec<WeightedExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        self.check_trainable()?;
        let temperature = arguments::parse_training_temperature(options)?;
        self.score(batch, |batch| Call::ForwardBackward { batch, temperature }).await
    }

    /// Takes one optimizer step on the accumulated gradient, and returns that gradient's norm.
    pub async fn optim_step(&mut self, adamw: AdamWConfig) -> Result<f64> {
        self.check_trainable()?;
        arguments::check_adamw(&adamw)?;
        let (norm, step) =
            expect_message!(self.call(Call::OptimStep(adamw)).await?, Reply::Stepped { norm, step } => (norm, step))?;
        self.info.step = step;
        Ok(f32::from(norm).into())
    }

    /// Zeroes the accumulated gradient. It reports no error: if the workers have ended, the next call says so.
    pub async fn discard_gradient(&self) {
        let _ = self.call(Call::DiscardGradient).await;
    }

    /// Generates a completion for each prompt.
    pub async fn sample(&self, prompts: Vec<Vec<u32>>, options: &str) -> Result<Vec<Completion>> {
        self.complete(prompts, arguments::parse_sampling_options(options, &self.info)?).await
    }

    /// Generates a completion for one prompt, and also sends its text to the observer as it grows.
    pub async fn stream(&self, prompt: Vec<u32>, options: &str) -> Result<Completion> {
        let options = SamplingOptions { streams: true, ..arguments::parse_sampling_options(options, &self.info)? };
        self.complete(vec![prompt], options).await?.pop().ok_or_else(unexpected_message)
    }

    async fn complete(&self, prompts: Vec<Vec<u32>>, options: SamplingOptions) -> Result<Vec<Completion>> {
        arguments::check_prompts(&prompts, &self.info)?;
        let max_new_tokens_of = |prompt: &Vec<u32>| options.max_new_tokens.min(self.info.cutoff_len - prompt.len());
        if prompts.iter().map(max_new_tokens_of).sum::<usize>() > CALL_LIMITS.sample_tokens {
            let limit = CALL_LIMITS.sample_tokens;
            let remedy = "lower max_new_tokens, or pass fewer prompts";
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("the call could give more than the limit of {limit} tokens; {remedy}"),
            ));
        }
        let total = prompts.len();
        let mut sent = 0;
        let mut results = Vec::new();
        for prompts in split_into_parts(prompts, |prompt| prompt.len() + max_new_tokens_of(prompt)) {
            let first = sent;
            sent += prompts.len();
            let call = Call::Sample { prompts, first, is_last: sent == total, options: options.clone() };
            let reply = self.call(call).await?;
            if matches!(reply, Reply::Done) {
                continue;
            }
            results.extend(expect_message!(reply, Reply::Completions(completions) => completions)?);
            while results.len() < sent {
                let reply = self.call(Call::NextCompletions).await?;
                results.extend(expect_message!(reply, Reply::Completions(completions) => completions)?);
            }
        }
        Ok(results)
    }

    /// Writes `entry`, a JSON object of metrics and texts, to the trainer's log.
    pub async fn log(&self, entry: &str) -> Result<()> {
        self.call(Call::Log(arguments::parse_log_entry(entry)?)).await.map(drop)
    }

    pub async fn save(&self, dir: String) -> Result<()> {
        self.call(Call::Save(arguments::checked_dir(dir)?)).await.map(drop)
    }

    pub async fn load(&mut self, dir: String) -> Result<()> {
        self.call_and_update_info(Some(Call::Load(arguments::checked_dir(dir)?))).await
    }
}
