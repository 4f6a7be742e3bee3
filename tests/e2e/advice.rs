//! Refusals and notices whose advice works when it is followed, and input that needs no refusal.

mod adapters;
mod keys;
mod layouts;
mod resuming;
mod tensors;
