//! GGUF, version 3, for llama.cpp. candle's writer wants every tensor in memory, so only the blocks are candle's.

use std::io::{self, Write};

use candle_core::quantized::{GgmlDType, QTensor};
use fthost_backend::chunk_ranges;
use fthost_types::{Error, Result};

use crate::families::{Body, TransformerConfig, rope};
use crate::tensor_files::Tensor;
use crate::{BaseModel, JsonSettings};

const ALIGNMENT: usize = 32;
const PIECE: usize = 1 << 16;

/// Parts of a tensor's name in transformers, and in llama.cpp.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub enum GgufValue {
    Count(u32),
    Float(f32),
    Flag(bool),
    Text(String),
    Kinds(Vec<i32>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
}

fn text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes().iter().chain(text.as_bytes()));
}

impl GgufValue {
    fn encode(&self, out: &mut Vec<u8>) {
        let (kind, count): (u32, _) = match self {
            Self::Count(_) => (4, None),
            Self::Float(_) => (6, None),
            Self::Flag(_) => (7, None),
            Self::Text(_) => (8, None),
            Self::Kinds(all) => (5, Some(all.len() as u64)),
            Self::Floats(all) => (6, Some(all.len() as u64)),
            Self::Texts(all) => (8, Some(all.len() as u64)),
        };
        out.extend(count.map(|_| 9).into_iter().chain([kind]).flat_map(u32::to_le_bytes));
        out.extend(count.into_iter().flat_map(u64::to_le_bytes));
        match self {
            Self::Count(value) => out.extend(value.to_le_bytes()),
            Self::Float(value) => out.extend(value.to_le_bytes()),
            Self::Flag(value) => out.push((*value).into()),
            Self::Text(value) => text(out, value),
            Self::Kinds(all) => out.extend(all.iter().flat_map(|value| value.to_le_bytes())),
            Self::Floats(all) => out.extend(all.iter().flat_map(|value| value.to_le_bytes())),
            Self::Texts(all) => all.iter().for_each(|value| text(out, value)),
        }
    }
}

struct Entry {
    /// In the model. RoPE's factors have none.
    source: Option<String>,
    name: String,
    shape: Vec<usize>,
    /// With its number in GGUF.
    kind: (GgmlDType, u32),
}

impl Entry {
    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() / self.kind.0.block_size() * self.kind.0.type_size()
    }
}

pub struct Gguf<'a> {
    model: &'a BaseModel,
    body: &'a TransformerConfig,
    architecture: &'a str,
    /// The caller adds the tokenizer's.
    pub facts: Vec<(String, GgufValue)>,
    entries: Vec<Entry>,
    /// What each of RoPE's frequencies is divided by.
    factors: Vec<f32>,
    /// What llama.cpp will do differently.
    pub caveat: Option<String>,
}

impl<'a> Gguf<'a> {
    pub fn new(model: &'a BaseModel, config: &JsonSettings, quantized: bool) -> Result<Self> {
        let trunk = &model.spec.trunk;
        let family = model.spec.model_type.as_str();
        let (Body::Transformer(body), "llama" | "mistral" | "qwen2" | "qwen3") = (&model.spec.body, family) else {
            return Err(Error::unsupported(format!(
                "export_gguf: {family} is not supported; Llama, Mistral and Qwen are"
            )));
        };
        let architecture = if family == "mistral" { "llama" } else { family };
        let theta = rope::theta(config)?;
        let context = config.get::<u32>("max_position_embeddings")?.unwrap_or(2048);
        let counts = [
            ("context_length", context as usize),
            ("vocab_size", trunk.vocab_size),
            ("embedding_length", trunk.hidden_size),
            ("block_count", trunk.layers),
            ("feed_forward_length", body.intermediate_size),
            ("attention.head_count", body.heads),
            ("attention.head_count_kv", body.key_value_heads),
            ("attention.key_length", body.head_dim),
            ("attention.value_length", body.head_dim),
            ("rope.dimension_count", body.head_dim),
        ];
        let mut own = Vec::from(counts.map(|(key, count)| (key, GgufValue::Count(count as u32))));
        own.extend([
            ("attention.layer_norm_rms_epsilon", GgufValue::Float(trunk.norm_eps)),
            ("rope.freq_base", GgufValue::Float(theta)),
        ]);

        let entry = |(source, shape): (String, Vec<usize>)| Entry {
            name: NAMES.iter().fold(source.clone(), |name, (theirs, ours)| name.replace(theirs, ours)),
            kind: match shape[..] {
                [_, cols] if quantized && cols % GgmlDType::Q8_0.block_size() == 0 => (GgmlDType::Q8_0, 8),
                [_, _] => (GgmlDType::F16, 1),
                _ => (GgmlDType::F32, 0),
            },
            source: Some(source),
            shape,
        };
        let mut entries: Vec<_> = model.contents()?.into_iter().map(entry).collect();
        let factors: Vec<_> =
            rope::plain(theta, body.head_dim).zip(&body.rope_frequencies).map(|(plain, own)| plain / own).collect();
        match (factors.iter().all(|factor| (factor / factors[0] - 1.0).abs() < 1e-5), architecture) {
            (true, _) if factors[0] == 1.0 => {}
            (true, _) => own.extend([
                ("rope.scaling.type", GgufValue::Text("linear".into())),
                ("rope.scaling.factor", GgufValue::Float(factors[0])),
            ]),
            (false, "llama") => {
                entries.push(Entry { source: None, ..entry(("rope_freqs.weight".into(), vec![factors.len()])) })
            }
            (false, _) => {
                return Err(Error::unsupported(format!(
                    "export_gguf: llama.cpp has no such RoPE scaling for {family}"
                )));
            }
        }

        let mut facts = vec![
            ("general.architecture".to_owned(), GgufValue::Text(architecture.to_owned())),
            ("general.file_type".to_owned(), GgufValue::Count(if quantized { 7 } else { 1 })),
            ("general.quantization_version".to_owned(), GgufValue::Count(2)),
        ];
        facts.extend(own.into_iter().map(|(key, fact)| (format!("{architecture}.{key}"), fact)));
        let window = body.windows.iter().flatten().min().filter(|window| **window < context as usize);
        let caveat = window.map(|window| {
            format!("llama.cpp has no sliding window for this family, so it differs past {window} tokens")
        });
        Ok(Self { model, body, architecture, facts, entries, factors, caveat })
    }

    /// Without the facts.
    pub fn bytes(&self) -> usize {
        self.entries.iter().map(Entry::len).sum()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        let mut offset = 0;
        header.extend([self.entries.len(), self.facts.len()].iter().flat_map(|count| (*count as u64).to_le_bytes()));
        for (key, fact) in &self.facts {
            text(&mut header, key);
            fact.encode(&mut header);
        }
        for entry in &self.entries {
            text(&mut header, &entry.name);
            header.extend((entry.shape.len() as u32).to_le_bytes());
            header.extend(entry.shape.iter().rev().flat_map(|size| (*size as u64).to_le_bytes()));
            header.extend(entry.kind.1.to_le_bytes().into_iter().chain((offset as u64).to_le_bytes()));
            offset += entry.len().next_multiple_of(ALIGNMENT);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        out.write_all(&header)?;
        for entry in &self.entries {
            let source = entry.source.as_ref().map(|name| self.model.tensor(name, &entry.shape)).transpose();
            match source.map_err(io::Error::other)?.flatten() {
                Some(tensor) => self.write_tensor(entry, &tensor, out)?,
                None => out.write_all(bytemuck::cast_slice(&self.factors))?,
            }
            out.write_all(&[0; ALIGNMENT][..entry.len().next_multiple_of(ALIGNMENT) - entry.len()])?;
        }
        Ok(())
    }

    fn write_tensor(&self, entry: &Entry, tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
        // llama.cpp's Llama turns neighbours, where transformers turns the halves of a head.
        let is_turned =
            self.architecture == "llama" && [".attn_q.", ".attn_k."].iter().any(|part| entry.name.contains(part));
        let cols = entry.shape.get(1).copied().unwrap_or(1);
        for range in chunk_ranges(0..tensor.elements, if is_turned { self.body.head_dim * cols } else { PIECE }) {
            let mut values = tensor.values(range)?;
            if is_turned {
                let (first, second) = values.split_at(values.len() / 2);
                values =
                    first.chunks(cols).zip(second.chunks(cols)).flat_map(|(a, b)| a.iter().chain(b)).copied().collect();
            }
            let values = candle_core::Tensor::new(values, &candle_core::Device::Cpu);
            let stored =
                values.and_then(|values| QTensor::quantize(&values, entry.kind.0)).map_err(io::Error::other)?;
            out.write_all(&stored.data().map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}
