//! The tokens that a job adds to its tokenizer, and the rows that its model gains for them.
//!
//! They come first from the job's adapters, and then from its config. So an adapter brings its tokens along, and a
//! config that names them again changes nothing. All of this is settled before planning, from a scan of the tokenizer.

use std::ops::Range;

use fthost_config::Settings;
use fthost_data::{Encoder, NewToken, VocabularyScan};
use fthost_files::Folder;
use fthost_model::{GrowthStep, ModelSpec, SavedAdapter};
use fthost_types::{Error, Reason, Result};

use crate::manifest::TrainedWith;

/// LLaMA-Factory rounds a grown vocabulary up to a multiple of this.
const VOCAB_MULTIPLE: usize = 64;
/// A message names at most this many tokens.
const LISTED_TOKENS: usize = 8;

/// One of the job's adapters, which are applied in order.
pub(super) struct JobAdapter {
    pub folder: Folder,
    pub trained_with: Option<TrainedWith>,
}

#[derive(Clone, Default)]
pub struct JobVocabulary {
    /// The tokens to add to the tokenizer, in order. Some may be in it already.
    pub new_tokens: Vec<NewToken>,
    pub growth: Vec<GrowthStep>,
    /// Whether `resize_vocab` is on, because the config sets it or adds a token.
    pub is_resized: bool,
    /// The ids for which the model's files hold no row. The last ones are padding, and belong to no token.
    grown_ids: Range<u32>,
    /// The tokens that this job brings in, so that neither the model nor an adapter has been trained on them.
    unseen_ids: Vec<u32>,
    /// Whether an adapter may have trained rows for tokens that it does not name, since it has no tokenizer with it.
    has_rows_without_tokens: bool,
    pub notices: Vec<String>,
}

/// Lists the first few of `names`.
fn list(names: &[String]) -> String {
    match names.len().checked_sub(LISTED_TOKENS) {
        Some(more @ 1..) => format!("{} and {more} more", names[..LISTED_TOKENS].join(", ")),
        _ => names.join(", "),
    }
}

/// Scans a tokenizer. A model without one can still be planned, as if its tokenizer filled the embedding.
fn scan(folder: &Folder, spec: &ModelSpec, texts: &[&str]) -> Result<VocabularyScan> {
    let scan = VocabularyScan::read(folder, &spec.model_type, texts)?;
    Ok(scan.unwrap_or_else(|| VocabularyScan::assumed(spec.vocab_size())))
}

/// Adds `tokens` to a scan, and returns the first that gets another id than it had, with that other id.
fn add_recorded<'a>(scan: &mut VocabularyScan, tokens: &'a [NewToken]) -> Option<(&'a NewToken, u32)> {
    tokens.iter().map(|token| (token, scan.add(&token.text, token.special).id)).find(|(token, id)| token.id != *id)
}

/// Whether the tokens that an adapter records were added to the tokenizer of the model in `folder`, as their ids show.
pub(super) fn extend_tokenizer_of(folder: &Folder, tokens: &[NewToken]) -> bool {
    let texts: Vec<_> = tokens.iter().map(|token| token.text.as_str()).collect();
    let scan = || VocabularyScan::read(folder, &ModelSpec::read(folder).ok()?.model_type, &texts).ok()?;
    !tokens.is_empty() && scan().is_some_and(|mut scan| add_recorded(&mut scan, tokens).is_none())
}

/// Opens an adapter for its tensors' shapes. A job that applies the adapter reports its faults itself.
fn open_quietly(folder: &Folder, spec: &ModelSpec) -> Option<SavedAdapter> {
    let mut adapter = SavedAdapter::open(folder).ok()?;
    adapter.match_to(spec).ok()?;
    Some(adapter)
}

impl JobVocabulary {
    /// `model` is the model's folder, and `tokenizer` is the one that the job loads its tokenizer from. A reference
    /// model also gets the tokens of its `policy`.
    pub(super) fn of_job(
        model: &Folder,
        tokenizer: &Folder,
        adapters: &[JobAdapter],
        settings: &Settings,
        policy: &Self,
    ) -> Result<Self> {
        let asked = &settings.vocabulary;
        let mut vocabulary = Self { is_resized: asked.resizes, ..Self::default() };
        let asks_for_tokens = asked.resizes || asked.all_tokens().next().is_some() || !policy.new_tokens.is_empty();
        if !asks_for_tokens && adapters.is_empty() {
            return Ok(vocabulary);
        }
        let spec = &ModelSpec::read(model)?;
        let mut adapter_sizes = Vec::new();
        for (position, adapter) in (1..).zip(adapters) {
            let is_continued = position == adapters.len() && settings.trains() && settings.model.adapter.is_some();
            adapter_sizes.push(vocabulary.inherit(adapter, spec, is_continued)?);
        }
        let is_of_other_tool =
            |(adapter, size): (&JobAdapter, &Option<_>)| adapter.trained_with.is_none() && size.is_some();
        vocabulary.has_rows_without_tokens =
            tokenizer.to_string() == model.to_string() && adapters.iter().zip(&adapter_sizes).any(is_of_other_tool);
        if asks_for_tokens || !vocabulary.new_tokens.is_empty() || !vocabulary.growth.is_empty() {
            vocabulary.add_tokens(model, tokenizer, spec, settings, policy)?;
        }
        for (adapter, size) in adapters.iter().zip(adapter_sizes) {
            vocabulary.check_adapter_size(&adapter.folder, size)?;
        }
        Ok(vocabulary)
    }

    /// The number of rows in the model's embedding, once it has grown.
    pub fn vocab_size(&self, spec: &ModelSpec) -> usize {
        self.growth.last().map_or(spec.vocab_size(), |step| step.vocab_size)
    }

    /// Takes over an adapter's tokens and growth. Returns the size of vocabulary that its tensors need, if any.
    fn inherit(&mut self, adapter: &JobAdapter, spec: &ModelSpec, is_continued: bool) -> Result<Option<usize>> {
        if let Some(trained) = &adapter.trained_with {
            for token in &trained.new_tokens {
                self.push_token(token.clone());
            }
            for step in &trained.vocabulary_growth {
                if step.vocab_size > self.vocab_size(spec) {
                    self.growth.push(step.clone());
                }
            }
        }
        let Some(saved) = open_quietly(&adapter.folder, spec) else { return Ok(None) };
        let needed_size = saved.vocab_size(spec);
        if let Some(size) = needed_size.filter(|size| *size > self.vocab_size(spec)) {
            let step = saved.into_growth_step(spec, size);
            if is_continued && step.needs_its_adapter() {
                return Err(Error::unsupported(format!(
                    "adapter_name_or_path: {} holds frozen rows for a grown vocabulary, which a continued adapter \
                     would lose; set `create_new_adapter: true` to train on top of it",
                    adapter.folder
                )));
            }
            self.growth.push(step);
        }
        Ok(needed_size)
    }

    fn push_token(&mut self, token: NewToken) {
        if !self.new_tokens.contains(&token) {
            self.new_tokens.push(token);
        }
    }

    /// Gives the config's tokens their ids, after those of the adapters, and grows the model if they need more rows.
    fn add_tokens(
        &mut self,
        model: &Folder,
        tokenizer: &Folder,
        spec: &ModelSpec,
        settings: &Settings,
        policy: &Self,
    ) -> Result<()> {
        let recorded = self.new_tokens.clone();
        let stop_words = settings.data.template.as_deref().map(Encoder::stop_words).transpose()?.unwrap_or_default();
        let mut texts: Vec<_> = settings.vocabulary.all_tokens().map(|(text, _)| text).collect();
        texts.extend(recorded.iter().chain(&policy.new_tokens).map(|token| token.text.as_str()));
        texts.extend(&stop_words);

        let mut tokens = scan(tokenizer, spec, &texts)?;
        // LLaMA-Factory always starts from the model's tokenizer, so that one decides whether a token counts as added.
        if tokenizer.to_string() == model.to_string() {
            self.switch_resizing_on(&tokens, settings);
        } else {
            self.switch_resizing_on(&scan(model, spec, &texts)?, settings);
        }
        if let Some((NewToken { text, id: trained_id, .. }, id)) = add_recorded(&mut tokens, &recorded) {
            return Err(Error::invalid(
                Reason::BadModel,
                format!(
                    "adapter_name_or_path: an adapter was trained with {text:?} as token {trained_id}, which is token \
                     {id} with the tokenizer of {tokenizer}; name the model and the adapters that it was trained on"
                ),
            ));
        }

        let inherited_size = self.vocab_size(spec);
        let known_count = if self.has_rows_without_tokens { inherited_size } else { tokens.id_count() };
        let first_unseen_id = known_count.min(inherited_size);
        self.follow_policy(policy, &mut tokens, spec);
        for (text, special) in settings.vocabulary.all_tokens() {
            self.push_token(tokens.add(text, special));
        }
        if self.is_resized {
            for text in stop_words {
                if tokens.id(text).is_none() {
                    self.notices.push(format!("the template's stop word {text:?} is added as a special token"));
                    self.push_token(tokens.add(text, true));
                }
            }
            let size_so_far = self.vocab_size(spec);
            if tokens.id_count() > size_so_far {
                let vocab_size = tokens.id_count().next_multiple_of(VOCAB_MULTIPLE);
                self.notices.push(format!("the vocabulary grows from {size_so_far} to {vocab_size} rows"));
                self.growth.push(GrowthStep::new(vocab_size, settings.train.seed));
            }
        }
        if self.has_rows_without_tokens && inherited_size > spec.vocab_size() && tokens.id_count() <= spec.vocab_size()
        {
            let found = "the adapter was trained with new tokens, but its folder has no tokenizer";
            self.notices.push(format!("{found}; set add_tokens and add_special_tokens as in its training"));
        }
        let end_id = tokens.id_count().min(self.vocab_size(spec)) as u32;
        self.grown_ids = spec.vocab_size() as u32..self.vocab_size(spec) as u32;
        self.unseen_ids = (first_unseen_id as u32..end_id).collect();
        if !settings.trains() {
            let remedy = "name the adapter that has trained them in adapter_name_or_path";
            self.notices.extend(self.describe_untrained(|_| false, remedy));
        }
        Ok(())
    }

    /// Adds the tokens of a reference model's `policy`. The model grows from the policy's seeds, so the policy's own
    /// base gets the very rows that it has under the policy.
    fn follow_policy(&mut self, policy: &Self, tokens: &mut VocabularyScan, spec: &ModelSpec) {
        for token in &policy.new_tokens {
            self.push_token(tokens.add(&token.text, token.special));
        }
        for step in &policy.growth {
            let size = self.vocab_size(spec);
            if tokens.id_count() > size && step.vocab_size > size {
                self.growth.push(GrowthStep::new(step.vocab_size, step.seed));
            }
        }
    }

    fn switch_resizing_on(&mut self, model_tokens: &VocabularyScan, settings: &Settings) {
        let added = settings.vocabulary.all_tokens().find(|(text, special)| !model_tokens.has_added(text, *special));
        if let Some((_, special)) = added.filter(|_| !self.is_resized) {
            self.is_resized = true;
            let key = if special { "add_special_tokens" } else { "add_tokens" };
            self.notices.push(format!("{key} switches resize_vocab on, as in LLaMA-Factory"));
        }
    }

    /// Refuses an adapter whose tensors have a row for each token of a vocabulary that has grown since.
    fn check_adapter_size(&self, adapter: &Folder, needed_size: Option<usize>) -> Result<()> {
        match (needed_size, self.growth.last()) {
            (Some(needed), Some(step)) if needed < step.vocab_size => Err(Error::unsupported(format!(
                "adapter_name_or_path: {adapter} has matrices for a vocabulary of {needed} rows, which cannot grow to \
                 {}; merge it with `fthost export` first, and name the result as model_name_or_path",
                step.vocab_size
            ))),
            _ => Ok(()),
        }
    }

    /// Returns the ids of the added tokens and of all the rows that the model has gained, in rising order. The padding
    /// is among them because PEFT's users draw any row anew that an adapter does not hold.
    pub fn new_token_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self.new_tokens.iter().map(|token| token.id).collect();
        ids.extend(self.grown_ids.clone());
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Warns of tokens that are new in a job that trains, unless it trains their rows.
    pub fn untrained_notice(&self, is_trained: impl Fn(u32) -> bool) -> Option<String> {
        self.describe_untrained(is_trained, "train a new adapter with `trainable_tokens: new`")
    }

    fn describe_untrained(&self, is_trained: impl Fn(u32) -> bool, remedy: &str) -> Option<String> {
        let name = |id: &u32| match self.new_tokens.iter().find(|token| token.id == *id) {
            Some(token) => format!("{:?}", token.text),
            None => id.to_string(),
        };
        let names: Vec<_> = self.unseen_ids.iter().filter(|id| !is_trained(**id)).map(name).collect();
        let found = format!("nothing trains the new tokens {} in both the embedding and the head", list(&names));
        (!names.is_empty()).then(|| format!("{found}; {remedy}"))
    }

    /// Describes the added tokens, if there are any. Checkpoints store this text, and compare it.
    pub fn describe_tokens(&self) -> Option<String> {
        let describe = |token: &NewToken| format!("{} as {}", token.text, token.id);
        (!self.new_tokens.is_empty()).then(|| self.new_tokens.iter().map(describe).collect::<Vec<_>>().join(", "))
    }

    /// Describes the growth, if there is any. Checkpoints store this text, and compare it.
    pub fn describe_growth(&self) -> Option<String> {
        let describe = |step: &GrowthStep| format!("{} rows from seed {}", step.vocab_size, step.seed);
        (!self.growth.is_empty()).then(|| self.growth.iter().map(describe).collect::<Vec<_>>().join(", then "))
    }
}
