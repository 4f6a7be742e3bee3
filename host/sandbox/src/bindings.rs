//! The Rust bindings that wasmtime generates from the WIT. A guest's handles stand for the broker's own types.

wasmtime::component::bindgen!({
    path: "wit",
    world: "experiment",
    imports: { default: async | trappable },
    with: { "fthost:train/runs.run": fthost_broker::Run, "fthost:train/training.trainer": fthost_broker::Trainer },
});

pub use fthost::train::{budget, runs, training, types};
