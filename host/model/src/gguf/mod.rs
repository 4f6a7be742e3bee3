//! Exports a model as GGUF, version 3, for llama.cpp.
//!
//! candle's writer wants every tensor in memory, so this module writes the file, and uses only candle's quantizer.

mod rope;

use std::io::{self, Write};

use candle_core::quantized::{GgmlDType, QTensor};
use fthost_backend::chunk_ranges;
use fthost_types::{Error, Result};

use self::rope::GgufRope;
use crate::base::BaseModel;
use crate::layer::LayerSpec;
use crate::mixers::MixerSpec;
use crate::spec::ModelSpec;
use crate::tensor_files::Tensor;

/// The header and every tensor are padded to a multiple of this many bytes.
const ALIGNMENT: usize = 32;
/// The number of elements that are converted at a time.
const CHUNK_ELEMENTS: usize = 1 << 16;

/// Parts of a tensor's name in transformers, and in llama.cpp.
const NAMES: [(&str, &str); 17] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

// These are GGUF's numbers for the types of metadata values.
const TYPE_U32: u32 = 4;
const TYPE_I32: u32 = 5;
const TYPE_F32: u32 = 6;
const TYPE_BOOL: u32 = 7;
const TYPE_STRING: u32 = 8;
const TYPE_ARRAY: u32 = 9;

// These are the values of `general.file_type`.
const MOSTLY_F16: u32 = 1;
const MOSTLY_Q8_0: u32 = 7;

/// A value in the file's metadata.
pub enum GgufValue {
    U32(u32),
    Float(f32),
    Bool(bool),
    String(String),
    /// An array of i32, such as the type of each token.
    I32s(Vec<i32>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
}

fn encode_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn encode_array_header(out: &mut Vec<u8>, element_type: u32, len: usize) {
    out.extend(TYPE_ARRAY.to_le_bytes());
    out.extend(element_type.to_le_bytes());
    out.extend((len as u64).to_le_bytes());
}

impl GgufValue {
    /// Appends the value's type, and then the value.
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(value) => {
                out.extend(TYPE_U32.to_le_bytes());
                out.extend(value.to_le_bytes());
            }
            Self::Float(value) => {
                out.extend(TYPE_F32.to_le_bytes());
                out.extend(value.to_le_bytes());
            }
            Self::Bool(value) => {
                out.extend(TYPE_BOOL.to_le_bytes());
                out.push((*value).into());
            }
            Self::String(value) => {
                out.extend(TYPE_STRING.to_le_bytes());
                encode_string(out, value);
            }
            Self::I32s(values) => {
                encode_array_header(out, TYPE_I32, values.len());
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Self::Floats(values) => {
                encode_array_header(out, TYPE_F32, values.len());
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Self::Strings(values) => {
                encode_array_header(out, TYPE_STRING, values.len());
                for value in values {
                    encode_string(out, value);
                }
            }
        }
    }
}

/// The type of a tensor's elements, as candle names it and as GGUF numbers it.
#[derive(Clone, Copy)]
struct TensorType {
    dtype: GgmlDType,
    number: u32,
}

const F32: TensorType = TensorType { dtype: GgmlDType::F32, number: 0 };
const F16: TensorType = TensorType { dtype: GgmlDType::F16, number: 1 };
const Q8_0: TensorType = TensorType { dtype: GgmlDType::Q8_0, number: 8 };

/// Where a tensor's values come from.
enum Source {
    /// The model's tensor of this name.
    Model(String),
    /// Values that follow from the config, such as RoPE's factors.
    Computed(Vec<f32>),
}

/// One tensor of the file.
struct Entry {
    source: Source,
    name: String,
    shape: Vec<usize>,
    stored_as: TensorType,
}

impl Entry {
    fn of_model_tensor(source: String, shape: Vec<usize>, quantized: bool) -> Self {
        // The text model of a multimodal one is exported as if it stood alone.
        let mut name = source.replace("model.language_model.", "model.");
        for (in_transformers, in_llama_cpp) in NAMES {
            name = name.replace(in_transformers, in_llama_cpp);
        }
        let stored_as = match shape[..] {
            [_, cols] if quantized && cols % Q8_0.dtype.block_size() == 0 => Q8_0,
            [_, _] => F16,
            _ => F32,
        };
        Self { source: Source::Model(source), name, shape, stored_as }
    }

    fn of_vector(name: &str, values: Vec<f32>) -> Self {
        Self { name: name.to_owned(), shape: vec![values.len()], stored_as: F32, source: Source::Computed(values) }
    }

    fn bytes(&self) -> usize {
        let dtype = self.stored_as.dtype;
        self.shape.iter().product::<usize>() / dtype.block_size() * dtype.type_size()
    }
}

/// llama.cpp's architectures, for the families that can be exported.
/// The layers of each of these families are alike in everything but their sliding windows.
#[derive(Clone, Copy, PartialEq)]
enum Architecture {
    Llama,
    Mistral3,
    Phi3,
    Qwen2,
    Qwen3,
}

impl Architecture {
    fn of(family: &str) -> Option<Self> {
        match family {
            "llama" | "mistral" => Some(Self::Llama),
            "ministral3" => Some(Self::Mistral3),
            "phi3" => Some(Self::Phi3),
            "qwen2" => Some(Self::Qwen2),
            "qwen3" => Some(Self::Qwen3),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral3 => "mistral3",
            Self::Phi3 => "phi3",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
        }
    }
}

fn narrowest_window(spec: &ModelSpec) -> Option<usize> {
    let window = |layer: &LayerSpec| if let MixerSpec::Attention(mixer) = &layer.mixer { mixer.window } else { None };
    spec.layers.iter().filter_map(window).min()
}

/// A GGUF file that is ready to be written.
pub struct Gguf<'a> {
    model: &'a BaseModel,
    architecture: Architecture,
    head_dim: usize,
    /// The file's metadata. The caller adds that of the tokenizer.
    pub metadata: Vec<(String, GgufValue)>,
    entries: Vec<Entry>,
    /// Notices of what llama.cpp will compute differently.
    pub caveats: Vec<String>,
}

impl<'a> Gguf<'a> {
    /// Matrices are stored as Q8_0 if `quantized`, and otherwise as f16.
    pub fn new(model: &'a BaseModel, quantized: bool) -> Result<Self> {
        let spec = &model.spec;
        let family = spec.model_type.as_str();
        let unsupported =
            || Error::unsupported(format!("export_gguf: {family} is not supported; Llama, Mistral, Phi and Qwen are"));
        let architecture = Architecture::of(family).ok_or_else(unsupported)?;
        let Some(LayerSpec {
            mixer_norm,
            mixer: MixerSpec::Attention(attention),
            rope: Some(layer_rope),
            feed_forward: Some(crate::blocks::FeedForwardSpec::Mlp(crate::blocks::MlpBlockSpec { mlp, .. })),
        }) = spec.layers.first()
        else {
            return Err(unsupported());
        };
        if architecture == Architecture::Phi3 && attention.heads * attention.head_dim != spec.embedding.hidden_size {
            let found = "export_gguf: llama.cpp's phi3 architecture has no head_dim but hidden_size over the heads";
            return Err(Error::unsupported(format!("{found}; export safetensors instead")));
        }
        let rope = GgufRope::new(layer_rope, architecture)?;
        let context_len = spec.context_len.unwrap_or(2048).min(u32::MAX as usize);

        let mut metadata = vec![
            ("general.architecture".to_owned(), GgufValue::String(architecture.name().to_owned())),
            ("general.file_type".to_owned(), GgufValue::U32(if quantized { MOSTLY_Q8_0 } else { MOSTLY_F16 })),
            ("general.quantization_version".to_owned(), GgufValue::U32(2)),
        ];
        let mut add = |key: &str, value: GgufValue| metadata.push((format!("{}.{key}", architecture.name()), value));
        for (key, count) in [
            ("context_length", context_len),
            ("vocab_size", spec.embedding.vocab_size),
            ("embedding_length", spec.embedding.hidden_size),
            ("block_count", spec.layers()),
            ("feed_forward_length", mlp.intermediate_size),
            ("attention.head_count", attention.heads),
            ("attention.head_count_kv", attention.key_value_heads),
            ("attention.key_length", attention.head_dim),
            ("attention.value_length", attention.head_dim),
        ] {
            add(key, GgufValue::U32(count as u32));
        }
        add("attention.layer_norm_rms_epsilon", GgufValue::Float(mixer_norm.eps));
        for (key, value) in rope.metadata {
            add(key, value);
        }
        let window = narrowest_window(spec).filter(|window| *window < context_len);
        if architecture == Architecture::Phi3 {
            // Older releases of llama.cpp require this key, in which zero means no window.
            add("attention.sliding_window", GgufValue::U32(window.unwrap_or(0) as u32));
        }

        let mut entries = Vec::new();
        for (name, shape) in model.contents()? {
            entries.push(Entry::of_model_tensor(name, shape, quantized));
        }
        for (name, factors) in rope.factors {
            entries.push(Entry::of_vector(name, factors));
        }

        let mut caveats = Vec::from_iter(rope.caveat);
        if let Some(window) = window {
            caveats
                .push(format!("llama.cpp has no sliding window for this family, so it differs past {window} tokens"));
        }
        Ok(Self { model, architecture, head_dim: attention.head_dim, metadata, entries, caveats })
    }

    /// The size of the tensors, without the header.
    pub fn bytes(&self) -> usize {
        self.entries.iter().map(Entry::bytes).sum()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.header())?;
        for entry in &self.entries {
            match &entry.source {
                Source::Model(name) => {
                    let tensor = self.model.tensor(name, &entry.shape).map_err(io::Error::other)?;
                    let tensor = tensor.ok_or_else(|| io::Error::other("the model has no weight files"))?;
                    self.write_tensor(entry, &tensor, out)?;
                }
                Source::Computed(values) => out.write_all(bytemuck::cast_slice(values))?,
            }
            let padding = entry.bytes().next_multiple_of(ALIGNMENT) - entry.bytes();
            out.write_all(&[0; ALIGNMENT][..padding])?;
        }
        Ok(())
    }

    fn header(&self) -> Vec<u8> {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend((self.entries.len() as u64).to_le_bytes());
        header.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in &self.metadata {
            encode_string(&mut header, key);
            value.encode(&mut header);
        }
        let mut offset = 0;
        for entry in &self.entries {
            encode_string(&mut header, &entry.name);
            header.extend((entry.shape.len() as u32).to_le_bytes());
            header.extend(entry.shape.iter().rev().flat_map(|size| (*size as u64).to_le_bytes()));
            header.extend(entry.stored_as.number.to_le_bytes());
            header.extend((offset as u64).to_le_bytes());
            offset += entry.bytes().next_multiple_of(ALIGNMENT);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        header
    }

    fn write_tensor(&self, entry: &Entry, tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
        // In llama.cpp's Llama and Mistral, RoPE pairs neighbouring values, where transformers pairs the two halves of
        // a head. So the rows of q and k are interleaved, one head at a time.
        let is_interleaved = matches!(self.architecture, Architecture::Llama | Architecture::Mistral3)
            && [".attn_q.", ".attn_k."].iter().any(|part| entry.name.contains(part));
        let cols = entry.shape.get(1).copied().unwrap_or(1);
        let chunk_elements = if is_interleaved { self.head_dim * cols } else { CHUNK_ELEMENTS };
        for range in chunk_ranges(0..tensor.elements, chunk_elements) {
            let mut values = tensor.values(range)?;
            if is_interleaved {
                values = interleave_halves(&values, cols);
            }
            let values = candle_core::Tensor::new(values, &candle_core::Device::Cpu).map_err(io::Error::other)?;
            let stored = QTensor::quantize(&values, entry.stored_as.dtype).map_err(io::Error::other)?;
            out.write_all(&stored.data().map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

/// Reorders the rows of a matrix so that those of its first half alternate with those of its second.
fn interleave_halves(matrix: &[f32], cols: usize) -> Vec<f32> {
    let (first, second) = matrix.split_at(matrix.len() / 2);
    first.chunks(cols).zip(second.chunks(cols)).flat_map(|(a, b)| a.iter().chain(b)).copied().collect()
}
