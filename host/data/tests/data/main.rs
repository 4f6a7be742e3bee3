//! Tests of the data crate through its public API, mostly against ids that LLaMA-Factory and transformers produced.

mod files;
mod fixtures;
mod own_templates;
mod parity;
mod readers;
mod serving;
mod splits;
mod tokenizers;
