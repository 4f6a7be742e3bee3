//! The paths under `--state`. Folders are named by ids, and never by anything that a user chose.
//!
//! ```text
//! fthost.sqlite            the database
//! server.lock              locked by the running server
//! cache/                   compiled guests
//! staging/                 uploads and removals in progress
//! tenants/N/files/         a tenant's lasting folder, which `fthost push` fills and which outlives its jobs
//! tenants/N/private/ID/    a job's program, uploads and logs
//! tenants/N/results/ID/    a job's results
//! ```

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use fthost_types::{Error, Reason, Result};
use tempfile::TempDir;

use crate::ids::{JobId, TenantId};

/// The canonical path of the state folder, from which all other paths follow.
#[derive(Clone)]
pub struct Layout(PathBuf);

/// The two folders of a job.
pub struct JobFolders {
    /// The folder for the job's program, uploads and logs.
    pub private: PathBuf,
    /// The folder that holds everything that the job may write.
    pub results: PathBuf,
}

impl Layout {
    /// Opens the state folder. If it does not exist, it is created with access for the current user only.
    pub fn create(state: &Path) -> Result<Self> {
        let io_error = |cause: io::Error| Error::io(format_args!("--state {}", state.display()), &cause);
        DirBuilder::new().recursive(true).mode(0o700).create(state).map_err(io_error)?;
        let root = fs::canonicalize(state).map_err(io_error)?;
        // Paths reach a job's process as JSON, so they must be UTF-8.
        if root.to_str().is_none() {
            return Err(io_error(io::ErrorKind::InvalidFilename.into()));
        }
        Ok(Self(root))
    }

    /// Opens a state folder that already holds a database.
    pub fn existing(state: &Path) -> Result<Self> {
        if !Self(state.to_owned()).database().exists() {
            return Err(Error::invalid(
                Reason::NotFound,
                format!("--state {}: holds no server's database", state.display()),
            ));
        }
        Self::create(state)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("fthost.sqlite")
    }

    pub fn lock(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// Returns the folder for files that are being uploaded or removed. The server empties it when it starts.
    pub fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    /// Creates a folder in [`staging`](Self::staging), which is removed when the returned value is dropped.
    pub(crate) fn create_staging_folder(&self) -> io::Result<TempDir> {
        fs::create_dir_all(self.staging())?;
        tempfile::tempdir_in(self.staging())
    }

    /// Returns the folder that holds everything of a tenant.
    pub fn tenant(&self, tenant: TenantId) -> PathBuf {
        self.0.join("tenants").join(tenant.to_string())
    }

    /// Returns a tenant's lasting folder.
    pub fn files(&self, tenant: TenantId) -> PathBuf {
        self.tenant(tenant).join("files")
    }

    /// Returns the parent of the results folders of a tenant's jobs.
    pub fn results(&self, tenant: TenantId) -> PathBuf {
        self.tenant(tenant).join("results")
    }

    /// Returns the parent of the private folders of a tenant's jobs.
    pub fn private(&self, tenant: TenantId) -> PathBuf {
        self.tenant(tenant).join("private")
    }

    pub fn job(&self, tenant: TenantId, job: JobId) -> JobFolders {
        JobFolders {
            private: self.private(tenant).join(job.to_string()),
            results: self.results(tenant).join(job.to_string()),
        }
    }
}

impl JobFolders {
    /// Returns the private folder and the results folder, for work that treats them alike.
    pub fn both(&self) -> [&Path; 2] {
        [&self.private, &self.results]
    }

    /// Returns the folder that holds the job's read-only uploads.
    pub fn uploads(&self) -> PathBuf {
        self.private.join("uploads")
    }
}
