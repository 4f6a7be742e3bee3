//! Where things lie under `--state`. Folders are named by ids, never by anything that a user chose.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use fthost_types::{Error, Reason, Result};
use tempfile::TempDir;

use crate::store::{JobId, TenantId};

#[derive(Clone)]
pub struct Layout(PathBuf);

/// The two folders of a job.
pub struct JobFolders {
    /// Its program, uploads and logs.
    pub private: PathBuf,
    /// All that it may write.
    pub results: PathBuf,
}

impl Layout {
    /// A new folder is for this user alone.
    pub fn create(state: &Path) -> Result<Self> {
        let created =
            DirBuilder::new().recursive(true).mode(0o700).create(state).and_then(|()| fs::canonicalize(state));
        let created = created.and_then(|path| {
            if path.to_str().is_some() { Ok(path) } else { Err(io::ErrorKind::InvalidFilename.into()) }
        });
        created.map(Self).map_err(|cause| Error::io(format_args!("--state {}", state.display()), &cause))
    }

    pub fn existing(state: &Path) -> Result<Self> {
        match Self(state.to_owned()).database().exists() {
            true => Self::create(state),
            false => Err(Error::invalid(
                Reason::NotFound,
                format!("--state {}: holds no server's database", state.display()),
            )),
        }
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

    /// For what is on its way in or out. A start empties it.
    pub fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    /// A new folder in [`staging`](Self::staging), which goes when it is dropped.
    pub(crate) fn staging_folder(&self) -> io::Result<TempDir> {
        fs::create_dir_all(self.staging())?;
        tempfile::tempdir_in(self.staging())
    }

    pub fn tenant(&self, tenant: TenantId) -> PathBuf {
        self.0.join("tenants").join(tenant.to_string())
    }

    /// The lasting folder.
    pub fn files(&self, tenant: TenantId) -> PathBuf {
        self.tenant(tenant).join("files")
    }

    pub fn results(&self, tenant: TenantId) -> PathBuf {
        self.tenant(tenant).join("results")
    }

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
    pub fn both(&self) -> [&Path; 2] {
        [&self.private, &self.results]
    }

    pub fn uploads(&self) -> PathBuf {
        self.private.join("uploads")
    }
}
