use std::path::PathBuf;

use fthost_types::{Bytes, Result};

use super::MAX_COUNT;
use crate::fields::Fields;

/// What an exported weight is stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    F32,
    Bf16,
    F16,
    Q8,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExportSettings {
    pub dir: Option<PathBuf>,
    pub shard: Bytes,
    /// None keeps each as it is.
    pub dtype: Option<Number>,
    pub gguf: Option<Number>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ChatSettings {
    /// Zero is greedy.
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: i64,
    pub max_new_tokens: usize,
    /// Names the keys that only a chat would have to honour, and cannot.
    pub unsupported: Option<&'static str>,
}

impl ExportSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let dtypes = [
            ("auto", None),
            ("bfloat16", Some(Number::Bf16)),
            ("float16", Some(Number::F16)),
            ("float32", Some(Number::F32)),
        ];
        Ok(Self {
            dir: fields.name("export_dir")?.map(PathBuf::from),
            shard: Bytes((fields.positive("export_size")?.unwrap_or(5.0) * 1e9) as u64),
            dtype: fields.choice("infer_dtype", &dtypes)?.flatten(),
            gguf: fields.choice("export_gguf", &[("f16", Number::F16), ("q8_0", Number::Q8), ("Q8_0", Number::Q8)])?,
        })
    }
}

impl ChatSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let temperature = fields.non_negative("temperature")?.unwrap_or(0.95);
        let penalizes = fields.positive("repetition_penalty")?.is_some_and(|penalty| penalty != 1.0);
        let searches = fields.positive("num_beams")?.is_some_and(|beams| beams != 1.0);
        let unsupported = match (penalizes, searches) {
            (true, true) => Some("each of repetition_penalty and num_beams"),
            (true, false) => Some("repetition_penalty"),
            (false, true) => Some("num_beams"),
            (false, false) => None,
        };
        Ok(Self {
            temperature: if fields.switch("do_sample")? == Some(false) { 0.0 } else { temperature },
            top_p: fields.number("top_p", "a number above 0, and at most 1", |p| p > 0.0 && p <= 1.0)?.unwrap_or(0.7),
            top_k: fields.whole("top_k", -1..=MAX_COUNT)?.unwrap_or(50),
            max_new_tokens: fields.whole("max_new_tokens", 1..=MAX_COUNT)?.unwrap_or(1024),
            unsupported,
        })
    }
}
