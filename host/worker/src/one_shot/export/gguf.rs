//! Exports a GGUF file for llama.cpp. The model crate writes the tensors, and this module adds the tokenizer and the
//! chat templates to the file's metadata.

use std::collections::HashMap;
use std::path::Path;

use fthost_config::ExportDType;
use fthost_data::{DEFAULT_TEMPLATE, Encoder, Runtime, Vocabulary};
use fthost_model::{BaseModel, Gguf, GgufFormat, GgufValue};
use fthost_types::{Bytes, Error, Reason, Result};

use super::Export;
use crate::model_files::ModelFiles;

/// The most threads that quantize. More would only wait for the one that reads and merges.
const MAX_THREADS: usize = 16;
/// The memory of each thread beyond the first, which holds its stack and its buffers for merging.
const THREAD_ALLOWANCE: Bytes = Bytes::mib(2);

/// What a GGUF export takes beyond any other export.
pub struct GgufNeeds {
    pub bytes: Bytes,
    pub threads: usize,
}

impl GgufNeeds {
    /// Refuses a model that llama.cpp cannot compute. It needs none of the weights.
    pub fn of(model_files: &ModelFiles, dtype: ExportDType, available_threads: usize) -> Result<Self> {
        let format = gguf_format(dtype);
        Gguf::new(&model_files.base, format)?;
        // Only the search for the scales of `q4_k_m` takes longer than reading and writing.
        let threads = if format == GgufFormat::Q4KM { available_threads.clamp(1, MAX_THREADS) } else { 1 };
        let thread_bytes: Bytes = (1..threads).map(|_| THREAD_ALLOWANCE).sum();
        // The file's header holds a second copy of the vocabulary.
        Ok(Self { bytes: model_files.tokenizer_bytes + thread_bytes, threads })
    }
}

fn gguf_format(dtype: ExportDType) -> GgufFormat {
    match dtype {
        ExportDType::Q8 => GgufFormat::Q8_0,
        ExportDType::Q4KM => GgufFormat::Q4KM,
        _ => GgufFormat::F16,
    }
}

impl Export<'_> {
    pub(super) fn write_gguf(&self, dir: &Path, encoder: &Encoder, dtype: ExportDType) -> Result<()> {
        let base = &self.model_files.base;
        let format = gguf_format(dtype);
        let mut gguf = Gguf::new(base, format)?;
        add_vocabulary(&mut gguf, encoder.tokenizer().vocabulary(base.spec.vocab_size())?);
        add_prompt_format(&mut gguf, base, encoder)?;
        self.outbox.notices(gguf.caveats.clone());
        let stop_ids = encoder.stop_ids();
        let mut new_tokens = self.model_files.origin.vocabulary.new_tokens.iter();
        if let Some(token) = new_tokens.find(|token| token.special && !stop_ids.contains(&token.id)) {
            self.outbox.notice(format!(
                "llama.cpp leaves special tokens such as {:?} out of a reply's text, unless it is run with --special",
                token.text
            ));
        }
        if base.spec.is_multimodal() {
            self.outbox.notice("the GGUF file holds only the text model, so it takes no images".to_owned());
        }

        let output = self.create_output(dir)?;
        output.check_free_space(Bytes::from(gguf.bytes()))?;
        let name = format!("model-{}.gguf", format.name());
        if let Ok(earlier) = output.folder.open(&name) {
            self.outbox.notice(format!("{} is replaced", earlier.name));
        }
        let staging = output.stage(None)?;
        staging.write(&name, |out| gguf.write(out))?;
        staging.publish()
    }
}

/// Adds the metadata key `tokenizer.{key}`.
fn add(gguf: &mut Gguf, key: &str, value: GgufValue) {
    gguf.metadata.push((format!("tokenizer.{key}"), value));
}

fn add_vocabulary(gguf: &mut Gguf, vocabulary: Vocabulary) {
    let Vocabulary { pre_tokenizer, tokens, merges, add_prefix_space, stripping_token } = vocabulary;
    if let Some(token) = stripping_token {
        gguf.caveats.push(format!(
            "the tokenizer strips the white space beside tokens such as {token:?}, and llama.cpp keeps it, so a prompt \
             may have more tokens there than it had in training"
        ));
    }
    if matches!(pre_tokenizer, Some("gpt-4o" | "tekken")) {
        let caveat = "llama.cpp splits words at combining marks, which this tokenizer does not, so scripts such as \
                      Devanagari get other tokens there";
        gguf.caveats.push(caveat.to_owned());
    }
    if let Some(pre_tokenizer) = pre_tokenizer {
        add(gguf, "ggml.model", GgufValue::String("gpt2".to_owned()));
        add(gguf, "ggml.pre", GgufValue::String(pre_tokenizer.to_owned()));
        add(gguf, "ggml.merges", GgufValue::Strings(merges.into_iter().map(|pair| pair.join(" ")).collect()));
    } else {
        // SentencePiece joins the pair that makes the token of the highest score, so an earlier merge scores higher.
        let ranks: HashMap<_, _> = merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
        let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32));
        add(gguf, "ggml.model", GgufValue::String("llama".to_owned()));
        add(gguf, "ggml.scores", GgufValue::Floats(scores.collect()));
        add(gguf, "ggml.add_space_prefix", GgufValue::Bool(add_prefix_space));
    }
    let (texts, kinds) = tokens.into_iter().map(|(text, kind)| (text, kind as i32)).unzip();
    add(gguf, "ggml.tokens", GgufValue::Strings(texts));
    add(gguf, "ggml.token_type", GgufValue::I32s(kinds));
}

/// Adds BOS, EOS and the chat templates, so that llama.cpp makes the prompts that training made.
fn add_prompt_format(gguf: &mut Gguf, base: &BaseModel, encoder: &Encoder) -> Result<()> {
    let tokenizer = encoder.tokenizer();
    let mut templates = encoder.served_chat_templates(Runtime::LlamaCpp);
    // Where nothing was trained and no template decides, a text begins as it does in transformers.
    let is_plain_model = base.merged.is_empty() && templates.is_empty();
    let adds_bos = if is_plain_model { tokenizer.bos_before_text } else { encoder.begins_with_bos() };
    add(gguf, "ggml.add_bos_token", GgufValue::Bool(adds_bos));
    // Training never ends a prompt with EOS.
    add(gguf, "ggml.add_eos_token", GgufValue::Bool(false));

    let Some(eos) = encoder.eos_override().or(tokenizer.eos) else {
        let message = "export_gguf: the tokenizer names no eos_token, so no reply would end";
        return Err(Error::invalid(Reason::BadModel, message));
    };
    // llama.cpp takes an arbitrary token for an id that is absent or out of range, so EOS stands in for a missing BOS.
    let bos = tokenizer.bos.filter(|bos| (*bos as usize) < base.spec.vocab_size()).unwrap_or(eos);
    add(gguf, "ggml.bos_token_id", GgufValue::U32(bos));
    add(gguf, "ggml.eos_token_id", GgufValue::U32(eos));

    if let Some(source) = templates.remove(DEFAULT_TEMPLATE) {
        add(gguf, "chat_template", GgufValue::String(source));
    }
    if !templates.is_empty() {
        add(gguf, "chat_templates", GgufValue::Strings(templates.keys().cloned().collect()));
    }
    for (name, source) in templates {
        add(gguf, &format!("chat_template.{name}"), GgufValue::String(source));
    }
    Ok(())
}
