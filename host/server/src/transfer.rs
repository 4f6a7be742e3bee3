//! A tenant's share of the server's threads and of the disk, for as long as one transfer takes.

use std::path::PathBuf;
use std::sync::Arc;

use fthost_types::{Bytes, Error, Reason, Result};
use tempfile::TempDir;

use crate::store::{Tenant, TenantId};
use crate::{App, limits};

/// It must be made and dropped where blocking is allowed.
pub struct Transfer {
    app: Arc<App>,
    tenant: TenantId,
    quota: Bytes,
    /// The database's figure, and the count of changes at which it was read.
    stored: Option<(Bytes, u64)>,
    pub written: Bytes,
    staging: Option<TempDir>,
}

impl Transfer {
    pub fn begin(app: &Arc<App>, tenant: &Tenant) -> Result<Self> {
        let mut scheduler = app.scheduler();
        let count = &mut scheduler.transfers.entry(tenant.id).or_default().count;
        if *count == limits::MAX_TRANSFERS {
            return Err(Error::failed(
                Reason::Busy,
                format!("you have {count} transfers under way, which is the limit; try again"),
            ));
        }
        *count += 1;
        let quota = Bytes(tenant.caps.disk_bytes);
        Ok(Self { app: Arc::clone(app), tenant: tenant.id, quota, stored: None, written: Bytes::ZERO, staging: None })
    }

    /// A new folder, which goes with whatever is still in it when the transfer ends.
    pub fn staging(&mut self) -> Result<PathBuf> {
        let folder = self.app.layout.staging_folder().map_err(|cause| Error::io("the server's state", &cause))?;
        Ok(self.staging.insert(folder).path().to_owned())
    }

    /// Counts `bytes` against the quota, or refuses them.
    pub fn admit(&mut self, bytes: Bytes) -> Result<()> {
        let scheduler = &mut *self.app.scheduler();
        let stored = match self.stored.filter(|(_, changes)| *changes == scheduler.disk_changes) {
            Some((stored, _)) => stored,
            None => self.stored.insert((self.app.store.disk_bytes(self.tenant)?, scheduler.disk_changes)).0,
        };
        let used = stored + scheduler.unstored_disk(self.tenant);
        let quota = self.quota;
        let transfers = scheduler.transfers.entry(self.tenant).or_default();
        if used + transfers.bytes + bytes > quota {
            return Err(Error::invalid(
                Reason::Quota,
                format!("your disk quota of {quota} would be passed; make room with `fthost rm`"),
            ));
        }
        self.written += bytes;
        transfers.bytes += bytes;
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.staging.take();
        let scheduler = &mut *self.app.scheduler();
        let transfers = scheduler.transfers.entry(self.tenant).or_default();
        transfers.count -= 1;
        transfers.bytes -= self.written;
        scheduler.disk_changes += 1;
    }
}
