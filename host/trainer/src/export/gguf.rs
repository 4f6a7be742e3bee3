//! Gives a GGUF file its tokenizer and its chat template.

use std::collections::HashMap;

use fthost_data::{Encoder, Vocabulary};
use fthost_model::{Fact, Gguf, Keys};
use fthost_protocol::Result;

use crate::Blueprint;

pub fn describe<'a>(blueprint: &'a Blueprint, config: &Keys, encoder: &Encoder, quantized: bool) -> Result<Gguf<'a>> {
    let (mut file, tokenizer) = (Gguf::new(&blueprint.model, config, quantized)?, encoder.tokenizer());
    let Vocabulary { splitting, tokens, merges, adds_space } =
        tokenizer.vocabulary(blueprint.model.config.vocab_size())?;
    let mut facts = match splitting {
        Some(name) => vec![
            ("ggml.model", Fact::Text("gpt2".to_owned())),
            ("ggml.pre", Fact::Text(name.to_owned())),
            ("ggml.merges", Fact::Texts(merges.into_iter().map(|pair| pair.join(" ")).collect())),
        ],
        None => {
            // SentencePiece joins the pair that makes the token of the highest score.
            let ranks: HashMap<_, _> =
                merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
            let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32));
            vec![
                ("ggml.model", Fact::Text("llama".to_owned())),
                ("ggml.scores", Fact::Floats(scores.collect())),
                ("ggml.add_space_prefix", Fact::Flag(adds_space)),
            ]
        }
    };
    let (texts, kinds) = tokens.into_iter().map(|(text, kind)| (text, kind as i32)).unzip();
    let adds_bos = tokenizer.bos.is_some_and(|bos| encoder.begins_with(bos));
    facts.extend([
        ("ggml.tokens", Fact::Texts(texts)),
        ("ggml.token_type", Fact::Kinds(kinds)),
        ("ggml.add_bos_token", Fact::Flag(adds_bos)),
    ]);
    let ends = [("ggml.bos_token_id", tokenizer.bos), ("ggml.eos_token_id", encoder.new_eos().or(tokenizer.eos))];
    facts.extend(ends.into_iter().filter_map(|(key, id)| Some((key, Fact::Count(id?)))));
    let template = encoder.new_chat_template().or_else(|| tokenizer.chat_template.clone());
    facts.extend(template.map(|source| ("chat_template", Fact::Text(source))));
    file.facts.extend(facts.into_iter().map(|(key, fact)| (format!("tokenizer.{key}"), fact)));
    Ok(file)
}
