//! The routes that report a tenant's account, the reserved memory, and the server's health.

use std::collections::{BTreeMap, HashMap};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use fthost_types::Result;

use super::AppState;
use super::response::ApiResult;
use crate::api::{self, Account, Counts, DeviceStatus, Refusal, Sample, Share, Status};
use crate::app::App;
use crate::ids::TenantId;
use crate::scheduler_state::PoolSample;
use crate::store::{Tenant, now};

/// Your account, and the devices' memory
///
/// Of other tenants it gives only totals.
#[utoipa::path(
    get,
    path = "/v1/status",
    responses(
        (status = 200, description = "Success", body = Status),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn status(State(app): AppState, tenant: Tenant) -> ApiResult<Json<Status>> {
    Ok(Json(app.blocking(move |app| build_status(app, tenant)).await?))
}

fn build_status(app: &App, tenant: Tenant) -> Result<Status> {
    let visible_tenants = if tenant.caps.sees_names { app.store.tenants()? } else { vec![tenant.clone()] };
    let visible_names: HashMap<_, _> = visible_tenants.into_iter().map(|tenant| (tenant.id, tenant.name)).collect();

    let scheduler = app.scheduler();
    let mut own_jobs = Counts::default();
    let mut others_jobs = Counts::default();
    for job in app.store.active_jobs()? {
        let counts = if job.tenant == tenant.id { &mut own_jobs } else { &mut others_jobs };
        if job.state == api::State::Queued {
            counts.queued += 1;
        } else {
            counts.running += 1;
        }
    }
    let devices = app.machine.pools().zip(&scheduler.histories).map(|(pool, history)| DeviceStatus {
        name: pool.name.clone(),
        description: pool.description.clone(),
        capacity_bytes: pool.capacity.0,
        reserved_bytes: history.reserved().0,
        peak_reserved_bytes: history.peak.0,
        history: history.samples.iter().map(|sample| anonymize(sample, &visible_names)).collect(),
    });
    Ok(Status {
        now: now(),
        devices: devices.collect(),
        account: Account {
            disk_bytes: scheduler.disk_used(&app.store, tenant.id)?.0,
            name: tenant.name,
            caps: tenant.caps,
        },
        own_jobs,
        others_jobs,
        models: app.options.hub_models.clone(),
        shared_folders: app.options.shared_folders.iter().map(|folder| folder.guest_path.clone()).collect(),
    })
}

/// Converts a sample for the API. The tenants that are not in `visible_names` are summed into one share with no name.
fn anonymize(sample: &PoolSample, visible_names: &HashMap<TenantId, String>) -> Sample {
    let mut bytes_by_name = BTreeMap::<Option<&String>, u64>::new();
    for (tenant, bytes) in &sample.by_tenant {
        *bytes_by_name.entry(visible_names.get(tenant)).or_default() += bytes.0;
    }
    let shares = bytes_by_name.into_iter().map(|(name, bytes)| Share { tenant: name.cloned(), bytes }).collect();
    Sample { at: sample.at, shares }
}

/// Whether the server could run a job
///
/// It could not if its database fails, or if the disk of its state or of its temporary files takes no writes.
#[utoipa::path(
    get,
    path = "/health",
    security(()),
    responses(
        (status = 200, description = "Success", body = String),
        (status = 500, description = "The database does not answer", body = Refusal),
        (status = 503, description = "A disk is full, or takes no writes", body = Refusal),
    ),
)]
pub async fn health(State(app): AppState) -> ApiResult<Response> {
    // This query only shows whether the database answers.
    app.blocking(|app| app.store.tenants()).await?;
    Ok(match app.blocking(|app| crate::health::check(app)).await {
        Ok(()) => "ok\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, Json(Refusal { error })).into_response(),
    })
}
