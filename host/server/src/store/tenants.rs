use fthost_types::{Bytes, Error, Reason, Result};
use rusqlite::{OptionalExtension, Row, params};
use sha2::{Digest, Sha256};

use super::{Json, Store, TenantId};
use crate::api::Caps;

#[derive(Clone, Debug)]
pub struct Tenant {
    pub id: TenantId,
    pub name: String,
    pub caps: Caps,
}

fn tenant(row: &Row) -> rusqlite::Result<Tenant> {
    Ok(Tenant { id: TenantId(row.get("id")?), name: row.get("name")?, caps: row.get::<_, Json<_>>("caps")?.0 })
}

/// A token has 256 random bits, so a slow or salted hash would add nothing.
fn hashed(token: &str) -> Vec<u8> {
    Sha256::digest(token).to_vec()
}

fn new_token() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)
        .map_err(|cause| Error::failed(Reason::Io, format!("no random bytes for a token: {cause}")))?;
    Ok(format!("fthost_{}", hex::encode(secret)))
}

impl Store {
    /// Returns its token, which is not kept.
    pub fn add_tenant(&self, name: &str, caps: Caps) -> Result<String> {
        let token = new_token()?;
        let sql = "INSERT OR IGNORE INTO tenants (name, token_hash, caps) VALUES (?, ?, ?)";
        match self.write(|db| db.execute(sql, params![name, hashed(&token), Json(caps)]))? {
            0 => Err(Error::invalid(
                Reason::Exists,
                format!("there is a tenant {name:?} already; `fthost tenant set` changes it"),
            )),
            _ => Ok(token),
        }
    }

    /// Those that have not been removed, by name.
    pub fn tenants(&self) -> Result<Vec<Tenant>> {
        self.read(|db| {
            db.prepare_cached("SELECT * FROM tenants WHERE token_hash IS NOT NULL ORDER BY name")?
                .query_map([], tenant)?
                .collect()
        })
    }

    pub fn authenticate(&self, token: &str) -> Result<Option<Tenant>> {
        self.read(|db| {
            db.prepare_cached("SELECT * FROM tenants WHERE token_hash = ?")?
                .query_row([hashed(token)], tenant)
                .optional()
        })
    }

    pub fn set_caps(&self, id: TenantId, caps: Caps) -> Result<()> {
        self.change("UPDATE tenants SET caps = ? WHERE id = ?", params![Json(caps), id.0])
    }

    /// Returns the new token. The old one stops working.
    pub fn rotate(&self, id: TenantId) -> Result<String> {
        let token = new_token()?;
        let sql = "UPDATE tenants SET token_hash = ? WHERE id = ? AND token_hash IS NOT NULL";
        self.write(|db| db.execute(sql, params![hashed(&token), id.0])).map(|_| token)
    }

    /// Its row stays, so that its folder's number is never another's.
    pub fn remove_tenant(&self, id: TenantId) -> Result<()> {
        self.change("UPDATE tenants SET token_hash = NULL WHERE id = ?", [id.0])
    }

    /// Deferred on a full disk.
    pub(crate) fn set_files_bytes(&self, id: TenantId, bytes: Bytes) -> Result<()> {
        let sql = "UPDATE tenants SET files_bytes = ?1 WHERE id = ?2 AND files_bytes != ?1";
        self.change_or_defer(move |db| db.execute(sql, params![bytes.0, id.0]))
    }

    /// Its lasting folder, and its jobs as they were last measured.
    pub fn disk_bytes(&self, id: TenantId) -> Result<Bytes> {
        let sql =
            "SELECT files_bytes + (SELECT total(disk_bytes) FROM jobs WHERE tenant = ?1) FROM tenants WHERE id = ?1";
        self.read(|db| db.prepare_cached(sql)?.query_row([id.0], |row| row.get::<_, f64>(0)))
            .map(|bytes| Bytes(bytes as u64))
    }
}
