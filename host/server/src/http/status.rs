use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use fthost_types::{Bytes, Result};

use super::AppState;
use super::response::ApiResult;
use crate::App;
use crate::api::{self, Account, Counts, DeviceStatus, Refusal, Sample, Share, Status};
use crate::store::{Tenant, TenantId, now};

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
    Ok(Json(app.blocking(move |app| describe(app, tenant)).await?))
}

fn describe(app: &Arc<App>, tenant: Tenant) -> Result<Status> {
    let named = if tenant.caps.sees_names { app.store.tenants()? } else { vec![tenant.clone()] };
    let names: HashMap<_, _> = named.iter().map(|tenant| (tenant.id, &tenant.name)).collect();
    let sample = |(at, by_tenant): &(f64, BTreeMap<TenantId, Bytes>)| {
        let mut shares = BTreeMap::<_, u64>::new();
        by_tenant.iter().for_each(|(id, bytes)| *shares.entry(names.get(id).copied()).or_default() += bytes.0);
        Sample {
            at: *at,
            shares: shares.into_iter().map(|(name, bytes)| Share { tenant: name.cloned(), bytes }).collect(),
        }
    };

    let scheduler = app.scheduler();
    let mut counts = [Counts::default(); 2];
    for job in app.store.active()? {
        let Counts { queued, running } = &mut counts[usize::from(job.tenant != tenant.id)];
        *if job.state == api::State::Queued { queued } else { running } += 1;
    }
    let devices = app.machine.pools().zip(&scheduler.histories).map(|(pool, record)| DeviceStatus {
        name: pool.name.clone(),
        description: pool.description.clone(),
        capacity_bytes: pool.capacity.0,
        reserved_bytes: record.reserved().0,
        peak_reserved_bytes: record.peak.0,
        history: record.samples.iter().map(sample).collect(),
    });
    Ok(Status {
        now: now(),
        devices: devices.collect(),
        account: Account { disk_bytes: scheduler.disk_used(app, tenant.id)?.0, name: tenant.name, caps: tenant.caps },
        own_jobs: counts[0],
        others_jobs: counts[1],
        models: app.options.hub_models.clone(),
        shared_folders: app.options.shared_folders.iter().map(|folder| folder.guest_path.clone()).collect(),
    })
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
    app.blocking(|app| app.store.tenants()).await?;
    Ok(match app.blocking(|app| crate::health::check(app)).await {
        Ok(()) => "ok\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, Json(Refusal { error })).into_response(),
    })
}
