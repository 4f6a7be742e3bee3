//! Accounts for a submission, push, pull or removal in progress, against its tenant's transfer limit and disk quota.

use std::path::PathBuf;
use std::sync::Arc;

use fthost_types::{Bytes, Error, Reason, Result};
use tempfile::TempDir;

use crate::app::App;
use crate::ids::TenantId;
use crate::limits;
use crate::store::Tenant;

/// A guard for one transfer, which holds the tenant's share of the server's threads and disk until it is dropped.
///
/// Creating it and dropping it take the scheduler's lock, so both must happen where blocking is allowed.
pub struct Transfer {
    app: Arc<App>,
    tenant: TenantId,
    quota: Bytes,
    cached_usage: Option<CachedUsage>,
    /// The bytes that this transfer has charged to the quota.
    pub charged: Bytes,
    staging: Option<TempDir>,
}

/// The tenant's disk usage as the database has it, cached so that not every chunk of an upload needs a query.
#[derive(Clone, Copy)]
struct CachedUsage {
    bytes: Bytes,
    /// The scheduler's `disk_usage_version` when `bytes` was read.
    version: u64,
}

impl Transfer {
    /// Counts a new transfer, or refuses it if the tenant has too many in progress.
    pub fn begin(app: &Arc<App>, tenant: &Tenant) -> Result<Self> {
        let mut scheduler = app.scheduler();
        let transfers = scheduler.transfers.entry(tenant.id).or_default();
        if transfers.count == limits::MAX_TRANSFERS {
            return Err(Error::failed(
                Reason::Busy,
                format!("you have {} transfers under way, which is the limit; try again", transfers.count),
            ));
        }
        transfers.count += 1;
        Ok(Self {
            app: Arc::clone(app),
            tenant: tenant.id,
            quota: Bytes(tenant.caps.disk_bytes),
            cached_usage: None,
            charged: Bytes::ZERO,
            staging: None,
        })
    }

    /// Creates a staging folder. When the transfer ends, the folder is removed with whatever is still in it.
    pub fn create_staging_folder(&mut self) -> Result<PathBuf> {
        let folder =
            self.app.layout.create_staging_folder().map_err(|cause| Error::io("the server's state", &cause))?;
        let path = folder.path().to_owned();
        self.staging = Some(folder);
        Ok(path)
    }

    /// Counts `bytes` against the tenant's disk quota, or refuses them if they would exceed it.
    pub fn charge_quota(&mut self, bytes: Bytes) -> Result<()> {
        let scheduler = &mut *self.app.scheduler();
        let version = scheduler.disk_usage_version;
        let recorded = match self.cached_usage {
            Some(cached) if cached.version == version => cached.bytes,
            _ => self.app.store.disk_bytes(self.tenant)?,
        };
        self.cached_usage = Some(CachedUsage { bytes: recorded, version });

        let used = recorded + scheduler.unrecorded_disk(self.tenant);
        let transfers = scheduler.transfers.entry(self.tenant).or_default();
        if used + transfers.bytes + bytes > self.quota {
            return Err(Error::invalid(
                Reason::Quota,
                format!("your disk quota of {} would be passed; make room with `fthost rm`", self.quota),
            ));
        }
        self.charged += bytes;
        transfers.bytes += bytes;
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // The staged files are removed first, outside the scheduler's lock, and only then stop counting.
        drop(self.staging.take());
        let scheduler = &mut *self.app.scheduler();
        let transfers = scheduler.transfers.entry(self.tenant).or_default();
        transfers.count -= 1;
        transfers.bytes -= self.charged;
        scheduler.disk_usage_version += 1;
    }
}
