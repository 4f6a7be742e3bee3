//! Gives a GGUF file its tokenizer and its chat template.

use std::collections::HashMap;

use fthost_data::{DEFAULT_TEMPLATE, Encoder, Runtime, Vocabulary};
use fthost_model::{Gguf, GgufValue, JsonSettings};
use fthost_types::{Error, Reason, Result};

use crate::ModelFiles;

pub fn describe<'a>(
    blueprint: &'a ModelFiles,
    config: &JsonSettings,
    encoder: &Encoder,
    quantized: bool,
) -> Result<Gguf<'a>> {
    let mut file = Gguf::new(&blueprint.model, config, quantized)?;
    let tokenizer = encoder.tokenizer();
    let Vocabulary { splitting, tokens, merges, adds_space } =
        tokenizer.vocabulary(blueprint.model.config.vocab_size())?;
    let mut facts = match splitting {
        Some(name) => vec![
            ("ggml.model", GgufValue::Text("gpt2".to_owned())),
            ("ggml.pre", GgufValue::Text(name.to_owned())),
            ("ggml.merges", GgufValue::Texts(merges.into_iter().map(|pair| pair.join(" ")).collect())),
        ],
        None => {
            // SentencePiece joins the pair that makes the token of the highest score.
            let ranks: HashMap<_, _> =
                merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
            let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32));
            vec![
                ("ggml.model", GgufValue::Text("llama".to_owned())),
                ("ggml.scores", GgufValue::Floats(scores.collect())),
                ("ggml.add_space_prefix", GgufValue::Flag(adds_space)),
            ]
        }
    };
    let (texts, kinds) = tokens.into_iter().map(|(text, kind)| (text, kind as i32)).unzip();
    facts.extend([("ggml.tokens", GgufValue::Texts(texts)), ("ggml.token_type", GgufValue::Kinds(kinds))]);

    let mut templates = encoder.served_chat_templates(Runtime::LlamaCpp);
    // Where nothing was trained and no template decides, a text begins as it does in transformers.
    let is_plain_model = blueprint.model.merged.is_empty() && templates.is_empty();
    let adds_bos = if is_plain_model { tokenizer.bos_before_text } else { encoder.begins_with_bos() };
    // Training never ends a prompt with EOS.
    facts.extend([("ggml.add_bos_token", GgufValue::Flag(adds_bos)), ("ggml.add_eos_token", GgufValue::Flag(false))]);
    // llama.cpp takes an arbitrary token for an id that is absent or out of range, so EOS stands in for a missing BOS.
    let eos = encoder.new_eos().or(tokenizer.eos).ok_or_else(|| {
        Error::invalid(Reason::BadModel, "export_gguf: the tokenizer names no eos_token, so no reply would end")
    })?;
    let bos = tokenizer.bos.filter(|bos| (*bos as usize) < blueprint.model.config.vocab_size()).unwrap_or(eos);
    facts.extend([("ggml.bos_token_id", GgufValue::Count(bos)), ("ggml.eos_token_id", GgufValue::Count(eos))]);

    facts.extend(templates.remove(DEFAULT_TEMPLATE).map(|source| ("chat_template", GgufValue::Text(source))));
    if !templates.is_empty() {
        facts.push(("chat_templates", GgufValue::Texts(templates.keys().cloned().collect())));
    }
    file.facts.extend(facts.into_iter().map(|(key, fact)| (format!("tokenizer.{key}"), fact)));
    let named = templates
        .into_iter()
        .map(|(name, source)| (format!("tokenizer.chat_template.{name}"), GgufValue::Text(source)));
    file.facts.extend(named);
    Ok(file)
}
