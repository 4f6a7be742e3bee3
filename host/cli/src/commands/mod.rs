//! One module for each command. Each has an `execute` function, and the command's own `Arguments` if it has any.

pub mod cancel;
pub mod chat;
pub mod completions;
pub mod data;
pub mod doctor;
pub mod export;
pub mod logs;
pub mod ls;
pub mod new;
pub mod plan;
pub mod ps;
pub mod pull;
pub mod push;
pub mod rm;
pub mod run;
pub mod serve;
pub mod submit;
pub mod tenant;
pub mod train;
