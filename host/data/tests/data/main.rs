//! Tests of the data crate through its public API, mostly against ids that LLaMA-Factory and transformers produced.

mod families;
mod files;
mod fixtures;
mod media;
mod own_templates;
mod parity;
mod readers;
mod serving;
mod splits;
mod tokenizers;
