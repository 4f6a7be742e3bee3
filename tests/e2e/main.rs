//! Tests of the `fthost` binary from outside, with real guests and real workers.

mod bad_input;
mod budget;
mod cases;
mod checkpoints;
mod cuda;
mod doctor;
mod evaluation;
mod export;
mod formats;
mod guest;
mod hub;
mod models;
mod modules;
mod offload;
mod parallel;
mod processes;
mod projects;
mod property;
mod runs;
mod sandbox;
mod server;
mod slurm;
mod train;
mod trainer_life;
mod trainers;
mod workdir;
