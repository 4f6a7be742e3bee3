pub mod doctor;
pub mod new;
pub mod plan;
pub mod run;
pub mod train;
