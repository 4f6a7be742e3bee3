//! The queries on the table `tenants`, and the tokens that tenants authenticate with.

use fthost_types::{Bytes, Error, Reason, Result};
use rusqlite::{OptionalExtension, Row, params};
use sha2::{Digest, Sha256};

use super::{Json, Store};
use crate::api::Caps;
use crate::ids::TenantId;

/// An account on the server, with its own token, files, jobs and caps.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub id: TenantId,
    pub name: String,
    pub caps: Caps,
}

fn tenant_from_row(row: &Row) -> rusqlite::Result<Tenant> {
    Ok(Tenant { id: TenantId(row.get("id")?), name: row.get("name")?, caps: row.get::<_, Json<_>>("caps")?.0 })
}

/// Hashes a token for storage. A token has 256 random bits, so a slow or salted hash would add nothing.
fn hash_token(token: &str) -> Vec<u8> {
    Sha256::digest(token).to_vec()
}

fn new_token() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)
        .map_err(|cause| Error::failed(Reason::Io, format!("no random bytes for a token: {cause}")))?;
    Ok(format!("fthost_{}", hex::encode(secret)))
}

impl Store {
    /// Adds a tenant and returns its token. The database keeps only the hash of the token.
    pub fn add_tenant(&self, name: &str, caps: Caps) -> Result<String> {
        let token = new_token()?;
        let sql = "INSERT OR IGNORE INTO tenants (name, token_hash, caps) VALUES (?, ?, ?)";
        let inserted_rows = self.write(|db| db.execute(sql, params![name, hash_token(&token), Json(caps)]))?;
        if inserted_rows == 0 {
            return Err(Error::invalid(
                Reason::Exists,
                format!("there is a tenant {name:?} already; `fthost tenant set` changes it"),
            ));
        }
        Ok(token)
    }

    /// Returns the tenants that have not been removed, sorted by name.
    pub fn tenants(&self) -> Result<Vec<Tenant>> {
        self.read(|db| {
            db.prepare_cached("SELECT * FROM tenants WHERE token_hash IS NOT NULL ORDER BY name")?
                .query_map([], tenant_from_row)?
                .collect()
        })
    }

    /// Returns the tenant that `token` belongs to, if any.
    pub fn authenticate(&self, token: &str) -> Result<Option<Tenant>> {
        self.read(|db| {
            db.prepare_cached("SELECT * FROM tenants WHERE token_hash = ?")?
                .query_row([hash_token(token)], tenant_from_row)
                .optional()
        })
    }

    pub fn set_caps(&self, id: TenantId, caps: Caps) -> Result<()> {
        self.execute("UPDATE tenants SET caps = ? WHERE id = ?", params![Json(caps), id.0])
    }

    /// Gives a tenant a new token, and returns it. The old token stops working.
    pub fn rotate_token(&self, id: TenantId) -> Result<String> {
        let token = new_token()?;
        let sql = "UPDATE tenants SET token_hash = ? WHERE id = ? AND token_hash IS NOT NULL";
        self.write(|db| db.execute(sql, params![hash_token(&token), id.0]))?;
        Ok(token)
    }

    /// Revokes a tenant's token. The row stays, so that no later tenant gets the same id and with it the same folder.
    pub fn remove_tenant(&self, id: TenantId) -> Result<()> {
        self.execute("UPDATE tenants SET token_hash = NULL WHERE id = ?", [id.0])
    }

    /// Stores the size of a tenant's lasting folder. The change is deferred on a full disk.
    pub(crate) fn set_files_bytes(&self, id: TenantId, bytes: Bytes) -> Result<()> {
        let sql = "UPDATE tenants SET files_bytes = ?1 WHERE id = ?2 AND files_bytes != ?1";
        self.write_or_defer(move |db| db.execute(sql, params![bytes.0, id.0]))
    }

    /// Returns the disk usage of a tenant's lasting folder and jobs, as they were last measured.
    pub fn disk_bytes(&self, id: TenantId) -> Result<Bytes> {
        let sql =
            "SELECT files_bytes + (SELECT total(disk_bytes) FROM jobs WHERE tenant = ?1) FROM tenants WHERE id = ?1";
        let bytes: f64 = self.read(|db| db.prepare_cached(sql)?.query_row([id.0], |row| row.get(0)))?;
        Ok(Bytes(bytes as u64))
    }
}
