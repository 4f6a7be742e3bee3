//! The keys of `fthost export`, which merges adapters into the model and writes its weights.

use std::path::PathBuf;

use fthost_types::{Bytes, Result};

use crate::fields::Fields;

/// The unit of `export_size`, which is the decimal gigabyte.
const BYTES_PER_GB: f64 = 1e9;

/// The data type that exported weights are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportDType {
    F32,
    Bf16,
    F16,
    /// GGUF's `q8_0`: 8-bit integers, with a scale for each block of 32.
    Q8,
    /// GGUF's `q4_k_m`: llama.cpp's mix of types, most of which have 4 bits.
    Q4KM,
}

/// Where and in what format `fthost export` writes the merged model.
#[derive(Clone, Debug, PartialEq)]
pub struct ExportSettings {
    /// The folder to write to (`export_dir`). An export requires it.
    pub dir: Option<PathBuf>,
    /// The size limit of one safetensors shard (`export_size`, in GB, default 5).
    pub shard: Bytes,
    /// The data type of the safetensors weights (`infer_dtype`). `None`, for `auto`, keeps each weight's own.
    /// `fthost chat` takes its precision from the same key.
    pub dtype: Option<ExportDType>,
    /// The data type of a GGUF file to write in place of safetensors (`export_gguf`).
    pub gguf: Option<ExportDType>,
}

impl ExportSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let dtypes = [
            ("auto", None),
            ("bfloat16", Some(ExportDType::Bf16)),
            ("float16", Some(ExportDType::F16)),
            ("float32", Some(ExportDType::F32)),
        ];
        let gguf_dtypes = [
            ("f16", ExportDType::F16),
            ("q8_0", ExportDType::Q8),
            ("Q8_0", ExportDType::Q8),
            ("q4_k_m", ExportDType::Q4KM),
            ("Q4_K_M", ExportDType::Q4KM),
        ];
        Ok(Self {
            dir: fields.name("export_dir")?.map(PathBuf::from),
            shard: Bytes((fields.positive("export_size")?.unwrap_or(5.0) * BYTES_PER_GB) as u64),
            dtype: fields.choice("infer_dtype", &dtypes)?.flatten(),
            gguf: fields.choice("export_gguf", &gguf_dtypes)?,
        })
    }
}
