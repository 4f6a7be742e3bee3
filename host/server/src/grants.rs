//! Decides which folders a job sees, under which names, and whether it may write them.

use std::fs;
use std::path::{Component, Path, PathBuf};

use fthost_files::grant_as;
use fthost_types::{Access, Error, Grant, Reason, Result};

use crate::api::{JobRequest, RESULTS};
use crate::app::App;
use crate::ids::TenantId;
use crate::layout::{JobFolders, Layout};
use crate::limits;

/// A folder that is about to be granted, and that may not exist yet.
struct Mount {
    /// The path under which the job finds the folder.
    name: String,
    host_path: PathBuf,
    access: Access,
}

impl Mount {
    fn read_only(name: &str, host_path: PathBuf) -> Self {
        Self { name: name.to_owned(), host_path, access: Access::Read }
    }
}

/// Returns the host path of the folder that a job writes as `name`.
///
/// The path lies among the job's results whatever the name, because a leading `/` and each `..` are dropped.
pub fn writable_path(folders: &JobFolders, name: &str) -> PathBuf {
    let mut path = folders.results.clone();
    for component in Path::new(name).components() {
        if let Component::Normal(part) = component {
            path.push(part);
        }
    }
    path
}

/// Returns the host path of the upload `request.dirs[index]`. An upload that the job may write lies among its results.
pub fn upload_path(folders: &JobFolders, request: &JobRequest, index: usize) -> PathBuf {
    let name = &request.dirs[index];
    let is_writable = request.writes.iter().any(|writable| Path::new(name).starts_with(writable));
    if is_writable { writable_path(folders, name) } else { folders.uploads().join(index.to_string()) }
}

/// Returns a job's grants, and creates those of their folders that lie in the state folder.
///
/// If two folders have the same name, the first of these wins: a writable folder, an upload, a folder of the tenant,
/// and a shared folder.
pub fn for_job(app: &App, tenant: TenantId, request: &JobRequest, folders: &JobFolders) -> Result<Vec<Grant>> {
    let mut mounts = Vec::new();
    for name in &request.writes {
        mounts.push(Mount { name: name.clone(), host_path: writable_path(folders, name), access: Access::Write });
    }
    for (index, name) in request.dirs.iter().enumerate() {
        let host_path = upload_path(folders, request, index);
        // An upload among the results is already visible through a writable folder.
        if !host_path.starts_with(&folders.results) {
            mounts.push(Mount::read_only(name, host_path));
        }
    }
    let uploaded_current_dir = mounts.iter().find(|mount| mount.name == ".").map(|mount| mount.host_path.clone());
    mounts.extend(tenant_mounts(&app.layout, tenant, uploaded_current_dir.as_deref()));
    for shared in &app.options.shared_folders {
        mounts.push(Mount::read_only(&shared.guest_path, shared.host_path.clone()));
    }

    let mut grants = Vec::<Grant>::new();
    for Mount { name, host_path, access } in mounts {
        if grants.iter().any(|earlier| earlier.guest_path == name) {
            continue;
        }
        let is_in_state_folder = host_path.starts_with(app.layout.root());
        if is_in_state_folder {
            fs::create_dir_all(&host_path).map_err(|cause| Error::io(&name, &cause))?;
        }
        match grant_as(&name, &host_path, access) {
            Ok(grant) => grants.push(grant),
            Err(error) if is_in_state_folder => return Err(error),
            Err(error) => tracing::warn!(%error, "a shared folder is left out"),
        }
    }
    Ok(grants)
}

/// Returns the tenant's own folders: its jobs' results as `jobs`, and its lasting folder as `.`.
///
/// If the job has uploaded a `.` of its own, that upload hides the lasting folder. Each subfolder of the lasting folder
/// is then mounted by its name instead, unless the upload has an entry of that name.
fn tenant_mounts(layout: &Layout, tenant: TenantId, uploaded_current_dir: Option<&Path>) -> Vec<Mount> {
    let lasting_folder = layout.files(tenant);
    let mut mounts =
        vec![Mount::read_only(RESULTS, layout.results(tenant)), Mount::read_only(".", lasting_folder.clone())];
    let Some(upload) = uploaded_current_dir else { return mounts };

    if let Ok(entries) = fs::read_dir(&lasting_folder) {
        let subfolders = entries
            .flatten()
            .filter(|entry| entry.path().is_dir())
            .filter_map(|entry| Some(Mount::read_only(entry.file_name().to_str()?, entry.path())));
        mounts.extend(subfolders.take(limits::MAX_LASTING_FOLDERS));
    }
    mounts.retain(|mount| !upload.join(&mount.name).exists());
    mounts
}

/// Refuses a shared folder that contains the state folder, or lies within it.
pub fn check_shared_folders(shared: &[Grant], layout: &Layout) -> Result<()> {
    for folder in shared {
        if folder.host_path.starts_with(layout.root()) || layout.root().starts_with(&folder.host_path) {
            return Err(Error::invalid(
                Reason::BadValue,
                format!("--share {}: overlaps --state, so tenants could read each other's files", folder.guest_path),
            ));
        }
    }
    Ok(())
}
