//! A trainer as its owner sees it: each method checks its arguments, and calls the worker once for each part of them.

use fthost_config::MAX_CONFIG;
use fthost_protocol::{Call, PART_TOKENS, Reply, TrainerInfo};
use fthost_types::{
    AdamWConfig, Completion, EncodedRow, Error, Reason, Result, SamplingOptions, Split, WeightedExample,
};
use tokio::sync::{mpsc, oneshot};

use crate::arguments::{self, CALL_LIMITS, bad_argument};
use crate::{Run, unexpected_message};

/// A call, and where its reply goes. The first has no call: it waits for the trainer to open.
pub(crate) type TrainerRequest = (Option<Call>, oneshot::Sender<Result<Reply>>);

/// Dropping it ends its worker. Its supervisor still cleans up.
pub struct Trainer {
    run: Run,
    requests: mpsc::Sender<TrainerRequest>,
    info: TrainerInfo,
}

/// Cuts `items` into runs of at most `PART_TOKENS`, or of one item.
fn parts<T>(items: Vec<T>, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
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

/// The contents of a reply of the expected kind.
macro_rules! expect {
    ($reply:expr, $kind:pat => $contents:expr) => {
        if let $kind = $reply { Ok($contents) } else { Err(unexpected_message()) }
    };
}

impl Trainer {
    pub(crate) async fn opened(run: Run, requests: mpsc::Sender<TrainerRequest>) -> Result<Self> {
        let mut trainer = Self { run, requests, info: TrainerInfo::default() };
        trainer.renew(None).await.map(|()| trainer)
    }

    /// If the worker has ended, this returns why, once its memory is back.
    async fn call(&self, call: impl Into<Option<Call>>) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send((call.into(), reply)).await;
        match replied.await {
            Ok(reply) => reply,
            Err(_) => Err(self.run.ending().await.err().unwrap_or_else(unexpected_message)),
        }
    }

    async fn renew(&mut self, call: Option<Call>) -> Result<()> {
        self.info = expect!(self.call(call).await?, Reply::Info(info) => info)?;
        Ok(())
    }

    /// Ends the worker now, and returns when nothing of it is left.
    pub async fn close(self) {
        self.run.cancel().await;
    }

    pub fn info(&self) -> &TrainerInfo {
        &self.info
    }

    pub async fn reset(&mut self, config: String) -> Result<()> {
        arguments::within("the config", &config, MAX_CONFIG.0 as usize)?;
        self.renew(Some(Call::Reset(config))).await
    }

    pub async fn encode(&self, text: String) -> Result<Vec<u32>> {
        arguments::within("the text", &text, CALL_LIMITS.text_bytes)?;
        expect!(self.call(Call::Encode(text)).await?, Reply::Tokens(tokens) => tokens)
    }

    pub async fn decode(&self, tokens: Vec<u32>) -> Result<String> {
        if tokens.len() > CALL_LIMITS.decode_tokens {
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("decode takes at most {} tokens", CALL_LIMITS.decode_tokens),
            ));
        }
        arguments::ids(&tokens, &self.info)?;
        expect!(self.call(Call::Decode(tokens)).await?, Reply::Text(text) => text)
    }

    pub async fn encode_chat(&self, chat: String) -> Result<EncodedRow> {
        arguments::within("the chat", &chat, CALL_LIMITS.text_bytes)?;
        expect!(self.call(Call::EncodeChat(chat)).await?, Reply::Rows(rows) => rows)?
            .pop()
            .ok_or_else(unexpected_message)
    }

    pub async fn examples(&self, split: &str, start: u64, count: u32) -> Result<Vec<EncodedRow>> {
        let (split, rows) = match split {
            "train" => (Split::Train, self.info.rows.train),
            "eval" => (Split::Eval, self.info.rows.eval),
            other => return Err(bad_argument(format!("split is {other:?}; expected train or eval"))),
        };
        let wanted = rows.saturating_sub(start).min(count.into()) as usize;
        let mut found = Vec::new();
        let mut bytes = 0;
        while found.len() < wanted {
            let call = Call::Examples { split, start: start + found.len() as u64, count: wanted - found.len() };
            for row in expect!(self.call(call).await?, Reply::Rows(rows) => rows)? {
                bytes += row.bytes();
                found.push(row);
            }
            if bytes > CALL_LIMITS.call_bytes {
                let message = format!(
                    "examples: {count} rows are past the limit of one call; ask for fewer than {}",
                    found.len()
                );
                return Err(Error::invalid(Reason::TooLarge, message));
            }
        }
        Ok(found)
    }

    async fn score(
        &self,
        batch: Vec<WeightedExample>,
        call: impl Fn(Vec<WeightedExample>) -> Call,
    ) -> Result<Vec<Vec<f32>>> {
        arguments::batch(&batch, &self.info)?;
        let mut all = Vec::new();
        for part in parts(batch, |example| example.tokens.len()) {
            let scores = expect!(self.call(call(part)).await?, Reply::Scores(scores) => scores)?;
            all.extend(scores.into_iter().map(|row| row.into_iter().map(f32::from).collect()));
        }
        Ok(all)
    }

    pub async fn log_probs(&self, batch: Vec<WeightedExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        let (temperature, policy) = arguments::scoring(options)?;
        self.score(batch, |batch| Call::LogProbs { batch, temperature, policy }).await
    }

    fn check_trainable(&self) -> Result<()> {
        let refusal = || bad_argument("the trainer was opened with `do_train: false`, so it has no room for gradients");
        self.info.trainable.then_some(()).ok_or_else(refusal)
    }

    pub async fn forward_backward(&self, batch: Vec<WeightedExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        self.check_trainable()?;
        let temperature = arguments::training(options)?;
        self.score(batch, |batch| Call::ForwardBackward { batch, temperature }).await
    }

    pub async fn optim_step(&mut self, update: AdamWConfig) -> Result<f64> {
        self.check_trainable()?;
        arguments::update(&update)?;
        let (norm, step) =
            expect!(self.call(Call::OptimStep(update)).await?, Reply::Stepped { norm, step } => (norm, step))?;
        self.info.step = step;
        Ok(f32::from(norm).into())
    }

    /// If the worker has ended, the next call says so.
    pub async fn discard_gradient(&self) {
        let _ = self.call(Call::DiscardGradient).await;
    }

    pub async fn sample(&self, prompts: Vec<Vec<u32>>, options: &str) -> Result<Vec<Completion>> {
        self.complete(prompts, arguments::sampling(options, &self.info)?).await
    }

    /// The same for one prompt, whose text also goes to the observer as it grows.
    pub async fn stream(&self, prompt: Vec<u32>, options: &str) -> Result<Completion> {
        let options = SamplingOptions { streams: true, ..arguments::sampling(options, &self.info)? };
        self.complete(vec![prompt], options).await?.pop().ok_or_else(unexpected_message)
    }

    async fn complete(&self, prompts: Vec<Vec<u32>>, options: SamplingOptions) -> Result<Vec<Completion>> {
        arguments::prompts(&prompts, &self.info)?;
        let growth = |prompt: &Vec<u32>| options.max_new_tokens.min(self.info.cutoff_len - prompt.len());
        if prompts.iter().map(growth).sum::<usize>() > CALL_LIMITS.sample_tokens {
            let most = CALL_LIMITS.sample_tokens;
            let remedy = "lower max_new_tokens, or pass fewer prompts";
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("the call could give more than the limit of {most} tokens; {remedy}"),
            ));
        }
        let mut all = Vec::new();
        for prompts in parts(prompts, |prompt| prompt.len() + growth(prompt)) {
            let call = Call::Sample { prompts, first: all.len(), options: options.clone() };
            all.extend(expect!(self.call(call).await?, Reply::Completions(completions) => completions)?);
        }
        Ok(all)
    }

    pub async fn log(&self, entry: &str) -> Result<()> {
        self.call(Call::Log(arguments::metrics(entry)?)).await.map(drop)
    }

    pub async fn save(&self, dir: String) -> Result<()> {
        self.call(Call::Save(arguments::path(dir)?)).await.map(drop)
    }

    pub async fn load(&mut self, dir: String) -> Result<()> {
        self.renew(Some(Call::Load(arguments::path(dir)?))).await
    }
}
