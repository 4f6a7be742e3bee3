CREATE TABLE tenants (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    token_hash BLOB UNIQUE, -- SHA-256; null once the tenant is removed
    caps TEXT NOT NULL,     -- JSON
    files_bytes INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE UNIQUE INDEX tenant_names ON tenants (name) WHERE token_hash IS NOT NULL;

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant INTEGER NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    cancelled INTEGER NOT NULL DEFAULT 0,  -- whether that has been asked for
    demand TEXT NOT NULL,                  -- JSON
    devices TEXT NOT NULL DEFAULT '[]',    -- JSON
    submitted_at REAL NOT NULL,
    started_at REAL,
    finished_at REAL,
    starts INTEGER NOT NULL DEFAULT 0,
    exit_code INTEGER,
    error TEXT,                            -- JSON
    activity TEXT NOT NULL DEFAULT '{}',   -- JSON
    disk_bytes INTEGER NOT NULL,
    request TEXT NOT NULL                  -- JSON
) STRICT;
CREATE INDEX jobs_of_tenants ON jobs (tenant, id, disk_bytes);
CREATE INDEX active_jobs ON jobs (id) WHERE finished_at IS NULL;
