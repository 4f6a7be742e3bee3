//! The folders that a job sees, and under which names.

use std::fs;
use std::path::{Component, Path, PathBuf};

use fthost_files::grant_as;
use fthost_types::{Access, Error, Grant, Reason, Result};

use crate::api::{JobRequest, RESULTS};
use crate::layout::{JobFolders, Layout};
use crate::store::TenantId;
use crate::{App, limits};

/// Where a job's folder `name` lies among its results.
pub fn written(folders: &JobFolders, name: &str) -> PathBuf {
    folders
        .results
        .iter()
        .chain(
            Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).map(Component::as_os_str),
        )
        .collect()
}

/// Where the upload with this index lies. One that the job may write is among its results.
pub fn uploaded(folders: &JobFolders, request: &JobRequest, index: usize) -> PathBuf {
    let name = &request.dirs[index];
    match request.writes.iter().any(|write| Path::new(name).starts_with(write)) {
        true => written(folders, name),
        false => folders.uploads().join(index.to_string()),
    }
}

/// Where two folders have one name, the earlier one here has it.
pub fn of_job(app: &App, tenant: TenantId, request: &JobRequest, folders: &JobFolders) -> Result<Vec<Grant>> {
    let files = app.layout.files(tenant);
    let mut all = Vec::new();
    all.extend(request.writes.iter().map(|name| (name.clone(), written(folders, name), Access::Write)));
    let uploads =
        request.dirs.iter().enumerate().map(|(index, name)| (name.clone(), uploaded(folders, request, index)));
    all.extend(
        uploads.filter(|(_, path)| !path.starts_with(&folders.results)).map(|(name, path)| (name, path, Access::Read)),
    );
    let current = all.iter().find(|(name, ..)| name == ".").map(|(_, path, _)| path.clone());

    let mut lasting = vec![(RESULTS.to_owned(), app.layout.results(tenant)), (".".to_owned(), files.clone())];
    if let Some(current) = &current {
        let entries = fs::read_dir(&files).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
        lasting.extend(
            entries
                .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
                .take(limits::MAX_LASTING_FOLDERS),
        );
        lasting.retain(|(name, _)| !current.join(name).exists());
    }
    let shared = app.options.shared_folders.iter().map(|shared| (shared.guest_path.clone(), shared.host_path.clone()));
    all.extend(lasting.into_iter().chain(shared).map(|(name, path)| (name, path, Access::Read)));

    let mut grants = Vec::<Grant>::new();
    for (name, path, access) in all {
        if grants.iter().all(|earlier| earlier.guest_path != name) {
            if path.starts_with(app.layout.root()) {
                fs::create_dir_all(&path).map_err(|cause| Error::io(&name, &cause))?;
            }
            match grant_as(&name, &path, access) {
                Err(error) if !path.starts_with(app.layout.root()) => {
                    tracing::warn!(%error, "a shared folder is left out")
                }
                granted => grants.push(granted?),
            }
        }
    }
    Ok(grants)
}

pub fn check_shared(shared: &[Grant], layout: &Layout) -> Result<()> {
    let overlaps =
        |folder: &&Grant| folder.host_path.starts_with(layout.root()) || layout.root().starts_with(&folder.host_path);
    shared.iter().find(overlaps).map_or(Ok(()), |folder| {
        Err(Error::invalid(
            Reason::BadValue,
            format!("--share {}: overlaps --state, so tenants could read each other's files", folder.guest_path),
        ))
    })
}
