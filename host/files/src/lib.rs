//! Opens files under an experiment's grants, and writes a run's results atomically.
//!
//! Every path that a guest or a config names is opened here, relative to an open folder, so that nothing can be swapped
//! between a check and a use. Reading starts at [`Files`], and writing results starts at [`OutputDir`].
//!
//! This crate knows nothing of models, datasets or configs.

mod folder;
mod grants;
mod input;
mod lfs;
mod output;
mod process_memory;
mod system;
mod text;

pub use folder::Folder;
pub use grants::{Files, grant, grant_as, normalize_folder_name};
pub use input::{InputFile, MAX_SETTINGS_FILE};
pub use lfs::refuse_lfs_pointer;
pub use output::{OutputDir, Staging};
pub use process_memory::ProcessMemory;
pub use system::{cache_folder, ignore_sigxfsz, is_on_tmpfs, limit_malloc_arenas, read_memory_stat};
pub use text::{decoded, read_text};
