//! Exports a GGUF file for llama.cpp. The model crate writes the tensors, and this module adds the tokenizer and the
//! chat templates to the file's metadata.

use std::collections::HashMap;
use std::path::Path;

use fthost_config::ExportDType;
use fthost_data::{DEFAULT_TEMPLATE, Encoder, Runtime, Vocabulary};
use fthost_model::{BaseModel, Gguf, GgufValue};
use fthost_types::{Bytes, Error, Reason, Result};

use super::Export;

impl Export<'_> {
    pub(super) fn write_gguf(&self, dir: &Path, encoder: &Encoder, format: ExportDType) -> Result<()> {
        let base = &self.model_files.base;
        let is_quantized = format == ExportDType::Q8;
        let mut gguf = Gguf::new(base, is_quantized)?;
        add_vocabulary(&mut gguf, encoder.tokenizer().vocabulary(base.spec.vocab_size())?);
        add_prompt_format(&mut gguf, base, encoder)?;
        self.outbox.notices(gguf.caveats.clone());
        if base.spec.is_multimodal() {
            self.outbox.notice("the GGUF file holds only the text model, so it takes no images".to_owned());
        }

        let output = self.create_output(dir)?;
        output.check_free_space(Bytes::from(gguf.bytes()))?;
        let name = if is_quantized { "model-q8_0.gguf" } else { "model-f16.gguf" };
        if let Ok(earlier) = output.folder.open(name) {
            self.outbox.notice(format!("{} is replaced", earlier.name));
        }
        let staging = output.stage(None)?;
        staging.write(name, |out| gguf.write(out))?;
        staging.publish()
    }
}

/// Adds the metadata key `tokenizer.{key}`.
fn add(gguf: &mut Gguf, key: &str, value: GgufValue) {
    gguf.metadata.push((format!("tokenizer.{key}"), value));
}

fn add_vocabulary(gguf: &mut Gguf, Vocabulary { pre_tokenizer, tokens, merges, add_prefix_space }: Vocabulary) {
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
