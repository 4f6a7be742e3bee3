//! The engine's tests, which all run in process on the tiny models of `tests/reference`.

mod case;
mod consistency;
mod data_parallel;
mod dropout;
mod edited;
mod experts;
mod gemma;
mod lfm2;
mod longrope;
mod objectives;
mod parity;
mod plans;
mod prequantized;
mod qwen3_5;
mod sampling;
