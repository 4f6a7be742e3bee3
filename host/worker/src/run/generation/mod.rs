//! Evaluation by generation: samples a reply for each evaluation row, and scores it against the row's label.
//!
//! Rows are read, sampled, scored and written a batch at a time, so memory does not grow with their number.

mod prompts;
mod replies;

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;

use fthost_config::ChatSettings;
use fthost_data::Encoder;
use fthost_engine::{Engine, MetricSums, SampleRequest};
use fthost_model::SamplingParams;
use fthost_protocol::Event;
use fthost_types::{Error, ErrorCode, Policy, Reason, Result};
use serde::Serialize;

use self::prompts::{PromptRow, Prompts};
use self::replies::ReplyDecoder;
use super::context::{RunContext, predictions_file_error};
use super::stages::Evaluation;
use crate::metrics::{SIMILARITY_METRICS, similarity_scores};
use crate::model_files::ModelFiles;

/// A batch has this many tokens more than the plan has queue room for. The allowance for reading a row holds them,
/// since no dataset is read any more.
const BATCH_TOKENS: usize = 1 << 16;
/// The vectors of a row and of its completion take as much memory as this many tokens, even when they are empty.
const TOKENS_PER_ROW: usize = 16;
/// The ranks exchange their completions in messages of about this many tokens.
const GATHERED_TOKENS: usize = 1 << 14;
/// A plan has room for a reply of full length, so replies have the same limit as `cutoff_len`.
const MAX_NEW_TOKENS: usize = 1 << 20;

/// Refuses sampling keys that generation cannot follow.
pub fn check_sampling(sampling: &ChatSettings) -> Result<()> {
    if let Some(keys) = sampling.unsupported {
        return Err(Error::unsupported(format!("{keys} is not supported in generation; remove it")));
    }
    let count = sampling.max_new_tokens;
    if count > MAX_NEW_TOKENS {
        let message = format!("max_new_tokens: is {count}, and a run generates at most {MAX_NEW_TOKENS}; lower it");
        return Err(Error::invalid(Reason::BadValue, message));
    }
    Ok(())
}

/// One line of `generated_predictions.jsonl`.
#[derive(Serialize)]
struct PredictionLine {
    prompt: String,
    predict: String,
    label: String,
}

/// Some consecutive rows that are sampled together.
struct Batch {
    first_row: u64,
    prompts: Vec<Vec<u32>>,
    labels: Vec<Vec<u32>>,
}

/// Counts the rows whose scores may mislead.
#[derive(Default)]
struct Caveats {
    rows: u64,
    /// The replies that `max_new_tokens` ended.
    cut_replies: u64,
    /// The labels of which nothing is left without their special tokens.
    emptied_labels: u64,
}

pub struct Generator<'a> {
    run: RunContext<'a>,
    pub prompts: Prompts,
    decoder: ReplyDecoder,
    /// The count of cut replies differs between evaluations, and the user hears only the first.
    has_told_of_cut_replies: Cell<bool>,
}

impl<'a> Generator<'a> {
    /// Returns `None` if the run does not generate. Otherwise the tokenizer stays loaded for as long as the generator.
    /// `data_notices` are those that the user got when the run's own rows were tokenized.
    pub fn new(
        run: RunContext<'a>,
        encoder: &Encoder,
        model_files: &ModelFiles,
        data_notices: &[String],
    ) -> Result<Option<Self>> {
        if !run.settings.evaluation.generates {
            return Ok(None);
        }
        let prompts = Prompts::tokenize(run, encoder, model_files.base.spec.vocab_size(), data_notices)?;
        let decoder = ReplyDecoder::new(encoder, &model_files.origin.vocabulary.new_tokens);
        Ok(Some(Self { run, prompts, decoder, has_told_of_cut_replies: Cell::new(false) }))
    }

    /// Generates a reply for each of `rows`. Every rank calls this, and rank 0 alone scores the replies and writes a
    /// line for each to `out`. Every rank returns `None` if any of them was asked to stop meanwhile.
    pub fn generate(
        &self,
        engine: &mut Engine,
        mut rows: Range<u64>,
        out: &mut dyn Write,
    ) -> Result<Option<Evaluation>> {
        let mut evaluation = Evaluation::default();
        let mut caveats = Caveats::default();
        while !rows.is_empty() {
            let batch = self.next_batch(&mut rows)?;
            let own_replies = self.sample_own_rows(engine, &batch)?;
            let is_stopped = self.run.worker.group.all_gather(own_replies.is_none())?.contains(&true);
            let Some(own_replies) = own_replies.filter(|_| !is_stopped) else { return Ok(None) };
            let replies = self.gather(own_replies)?;
            evaluation.micro_batches += 1;
            if !self.run.worker.group.is_leader() {
                continue;
            }
            for ((prompt, label), reply) in batch.prompts.iter().zip(&batch.labels).zip(&replies) {
                self.score(reply, label, &mut evaluation.metrics, &mut caveats)?;
                self.write_line(prompt, reply, label, out)?;
            }
            self.report_progress(rows.start);
        }
        self.report_caveats(&caveats);
        Ok(Some(evaluation))
    }

    /// Takes as many rows from the front of `rows` as the plan has host memory for, and at least one.
    fn next_batch(&self, rows: &mut Range<u64>) -> Result<Batch> {
        let mut batch = Batch { first_row: rows.start, prompts: Vec::new(), labels: Vec::new() };
        let mut tokens = 0;
        while tokens < BATCH_TOKENS + self.run.plan.queued_tokens
            && let Some(index) = rows.next()
        {
            let PromptRow { prompt, label } = self.prompts.read(index)?;
            tokens += prompt.len() + label.len() + self.run.settings.chat.max_new_tokens + TOKENS_PER_ROW;
            batch.prompts.push(prompt);
            batch.labels.push(label);
        }
        Ok(batch)
    }

    /// Returns a reply for each row of the batch, which is empty where another rank has the row. It returns `None` if
    /// this rank was asked to stop meanwhile.
    fn sample_own_rows(&self, engine: &mut Engine, batch: &Batch) -> Result<Option<Vec<Vec<u32>>>> {
        let RunContext { worker, settings, .. } = self.run;
        let ChatSettings { temperature, top_p, top_k, max_new_tokens, .. } = settings.chat;
        let params = SamplingParams {
            vocab_size: self.decoder.id_count().min(engine.model().vocab_size()),
            temperature: temperature as f32,
            top_k: (top_k > 0).then_some(top_k as usize),
            top_p: top_p as f32,
        };
        // A row's random numbers follow from the seed and its index alone. So they are the same in every evaluation, in
        // every batch and on every rank.
        let request = SampleRequest {
            prompts: &batch.prompts,
            max_new_tokens,
            params,
            policy: Policy::Current,
            seed: settings.train.seed,
            call: 0,
            first_prompt_number: batch.first_row as usize,
        };

        let mut finished = 0;
        let mut is_stop = |_: usize, tokens: &[u32]| {
            if worker.link.stop_requested() {
                return Err(Error::new(ErrorCode::Cancelled, Reason::Cancelled, "the generation was stopped"));
            }
            let is_stop = tokens.last().is_some_and(|id| self.decoder.is_stop(*id));
            if is_stop || tokens.len() == max_new_tokens {
                // The other ranks are taken to be as far as this one, until the batch ends.
                finished += worker.group.rank_info.world_size;
                self.report_progress(batch.first_row + finished.min(batch.prompts.len() - 1) as u64);
            }
            Ok(is_stop)
        };
        match engine.sample(&request, &mut is_stop) {
            Ok(completions) => Ok(Some(completions.into_iter().map(|completion| completion.tokens).collect())),
            Err(error) if error.reason == Reason::Cancelled => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fills in the replies that other ranks have sampled.
    fn gather(&self, mut replies: Vec<Vec<u32>>) -> Result<Vec<Vec<u32>>> {
        let group = &self.run.worker.group;
        let tokens_per_row = self.run.settings.chat.max_new_tokens + group.rank_info.world_size;
        for rows in replies.chunks_mut(GATHERED_TOKENS.div_ceil(tokens_per_row)) {
            let own: Vec<_> = rows.iter_mut().map(std::mem::take).collect();
            for of_rank in group.all_gather(own)? {
                for (reply, tokens) in rows.iter_mut().zip(of_rank) {
                    reply.extend(tokens);
                }
            }
        }
        Ok(replies)
    }

    fn score(&self, reply: &[u32], label: &[u32], sums: &mut MetricSums, caveats: &mut Caveats) -> Result<()> {
        let reply_text = self.decoder.decode_without_special_tokens(reply)?;
        let label_text = self.decoder.decode_without_special_tokens(label)?;
        for (name, score) in SIMILARITY_METRICS.into_iter().zip(similarity_scores(&reply_text, &label_text)) {
            sums.add(name, score);
        }
        caveats.rows += 1;
        caveats.cut_replies += u64::from(reply.last().is_some_and(|id| !self.decoder.is_stop(*id)));
        caveats.emptied_labels += u64::from(label_text.trim().is_empty() && self.decoder.hides_content(label));
        Ok(())
    }

    fn report_caveats(&self, &Caveats { rows, cut_replies, emptied_labels }: &Caveats) {
        if cut_replies > 0 && !self.has_told_of_cut_replies.replace(true) {
            let limit = self.run.settings.chat.max_new_tokens;
            self.run.notice(format!(
                "max_new_tokens {limit} cut {cut_replies} of {rows} replies before their end; a run says this only once"
            ));
        }
        if emptied_labels > 0 {
            self.run.notice(format!(
                "{emptied_labels} of {rows} labels have only special tokens, which the scores leave out, so any reply \
                 without text matches them; to have those tokens count, name them in add_special_tokens"
            ));
        }
    }

    fn write_line(&self, prompt: &[u32], reply: &[u32], label: &[u32], out: &mut dyn Write) -> Result<()> {
        let decode = |ids| match self.run.settings.evaluation.skip_special_tokens {
            true => self.decoder.decode_without_special_tokens(ids),
            false => self.decoder.decode(ids),
        };
        let line =
            PredictionLine { prompt: self.decoder.decode(prompt)?, predict: decode(reply)?, label: decode(label)? };
        serde_json::to_writer(&mut *out, &line).map_err(|cause| predictions_file_error(cause.into()))?;
        writeln!(out).map_err(predictions_file_error)
    }

    fn report_progress(&self, done: u64) {
        if self.run.worker.group.is_leader() {
            self.run.worker.outbox().event(Event::Generated { done, total: self.prompts.rows() });
        }
    }
}
