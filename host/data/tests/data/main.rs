//! Tests of the data crate through its public API, mostly against ids that LLaMA-Factory and transformers produced.

mod columns;
mod families;
mod files;
mod fixtures;
mod media;
mod own_templates;
mod parity;
mod preferences;
mod readers;
mod serving;
mod splits;
mod token_ids;
mod tokenizers;
