//! The engine's tests, which all run in process on the tiny models of `tests/reference`.

mod case;
mod consistency;
mod data_parallel;
mod dora;
mod dropout;
mod edited;
mod embeddings;
mod experts;
mod gemma;
mod lfm2;
mod longrope;
mod objectives;
mod parity;
mod plans;
mod prequantized;
mod primitives;
mod qwen3_5;
mod sampling;
