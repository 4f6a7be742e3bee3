//! The engine's tests, which all run in process on the tiny models of `tests/reference`.

mod case;
mod data_parallel;
mod dropout;
mod longrope;
mod objectives;
mod parity;
mod plans;
mod sampling;
