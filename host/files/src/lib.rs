//! Opens files under an experiment's grants, and puts a run's results in place.
//!
//! Every path that a guest or a config names is opened here, relative to an open folder, so that
//! nothing can be swapped between a check and a use. This crate knows nothing of models,
//! datasets or configs.

mod folder;
mod grants;
mod lfs;
mod output;
mod system;
mod text;

pub use folder::{Folder, InputFile, MAX_SETTINGS_FILE};
pub use grants::{Files, grant, grant_as, tidy};
pub use lfs::refuse_lfs_pointer;
pub use output::{OutputDir, Staging};
pub use system::{cache_folder, conserve_address_space, is_in_memory, kernel_figure, survive_file_size_limits};
pub use text::{decoded, read_text};
