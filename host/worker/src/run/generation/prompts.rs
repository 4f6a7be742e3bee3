//! The evaluation rows as generation needs them: each is one prompt, and the reply that is expected after it.

use std::rc::Rc;

use fthost_config::Settings;
use fthost_data::{Datasets, Encoder, EvalSet};
use fthost_types::Result;

use crate::run::context::RunContext;

/// The rows stay in an unlinked file. They are never packed, so they need not be numbered as the run's own are.
pub struct Prompts(Datasets);

pub struct PromptRow {
    pub prompt: Vec<u32>,
    pub label: Vec<u32>,
}

impl Prompts {
    /// Reads the evaluation rows a second time. The user hears only the notices that are not among `earlier_notices`,
    /// which are those of the first reading.
    pub fn tokenize(run: RunContext, encoder: &Encoder, vocab_size: usize, earlier_notices: &[String]) -> Result<Self> {
        let settings = Settings { data: run.settings.data.for_generation(), ..run.settings.clone() };
        // Without training, the training datasets are opened only if `val_size` takes rows from them.
        let mut without_training = settings.clone();
        without_training.train.do_train = Some(false);
        without_training.evaluation.predicts = true;
        let mut sources = run.worker.resolver().sources(&without_training)?;
        // `num_samples` draws the run's own evaluation rows only if the same datasets are read before them.
        if sources.draws_samples() {
            sources = run.worker.resolver().sources(&settings)?;
        }

        // A clone of the tokenizer shares its vocabulary.
        let encoder = Encoder::new(Rc::new(encoder.tokenizer().clone()), &encoder.settings().for_generation())?;
        // These notices are about the tokenizer and the template, which the user has heard of.
        encoder.take_notices();
        let notify = |text: String| {
            if !earlier_notices.contains(&text) {
                run.notice(format!("as prompts for generation, {text}"));
            }
        };
        let data = sources.tokenize(&encoder, vocab_size, notify)?;
        run.worker.group.check_same_input("prompts", data.eval.totals.hash)?;
        Ok(Self(data))
    }

    pub fn rows(&self) -> u64 {
        self.0.eval.rows()
    }

    /// The rows of each dataset, under `eval_on_each_dataset`.
    pub fn sets(&self) -> &[EvalSet] {
        &self.0.eval_sets
    }

    /// The label is the row's last span of labelled tokens, and the prompt is all before it. Of a preference pair, this
    /// reads the chosen side.
    pub fn read(&self, index: u64) -> Result<PromptRow> {
        let row = self.0.eval.row(index)?;
        let example = self.0.eval.read(row.sequences().next().unwrap_or(row))?;
        let Some(last) = example.labels.iter().rposition(Option::is_some) else {
            return Ok(PromptRow { prompt: example.ids, label: Vec::new() });
        };
        // Nothing predicts a row's first token, so a prompt has at least that one.
        let start = example.labels[..last].iter().rposition(Option::is_none).unwrap_or(0) + 1;
        let label = example.labels[start..=last].iter().flatten().copied().collect();
        Ok(PromptRow { prompt: example.ids[..start].to_vec(), label })
    }
}
