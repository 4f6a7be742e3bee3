//! Data parallel training: the ranks of a run, and the collectives between them.

mod all_reduce;
mod process_group;
mod relay;

pub use self::process_group::ProcessGroup;
pub use self::relay::Relay;
