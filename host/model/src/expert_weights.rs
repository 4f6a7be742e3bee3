//! Loads the matrices of routed experts, from each layout that checkpoints have.
