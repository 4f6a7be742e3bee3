use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use fthost_types::{Bytes, Error, Reason, Result};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::AppState;
use super::response::ApiResult;
use crate::App;
use crate::api::State::{Cancelled, Failed, Interrupted, Queued, Running, Succeeded};

type Labels = [(&'static str, String); 1];

/// Totals for Prometheus
///
/// They name no tenant, so they need no token.
#[utoipa::path(
    get,
    path = "/metrics",
    security(()),
    responses((status = 200, description = "Success", body = String)),
)]
pub async fn metrics(State(app): AppState) -> ApiResult<impl IntoResponse> {
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        app.blocking(encode).await?,
    ))
}

fn encode(app: &Arc<App>) -> Result<String> {
    let scheduler = app.scheduler();
    let active = app.store.active()?;
    let mut registry = Registry::with_prefix("fthost");
    let [capacity, reserved, peak, jobs] = [(); 4].map(|()| Family::<Labels, Gauge<u64, AtomicU64>>::default());
    for (pool, record) in app.machine.pools().zip(&scheduler.histories) {
        for (gauge, Bytes(bytes)) in [(&capacity, pool.capacity), (&reserved, record.reserved()), (&peak, record.peak)]
        {
            gauge.get_or_create(&[("device", pool.name.clone())]).set(bytes);
        }
    }
    for state in [Queued, Running] {
        jobs.get_or_create(&[("state", state.name().to_owned())])
            .set(active.iter().filter(|job| job.state == state).count() as u64);
    }
    let ended = Family::<Labels, Counter>::default();
    for state in [Succeeded, Failed, Cancelled, Interrupted] {
        ended
            .get_or_create(&[("state", state.name().to_owned())])
            .inc_by(scheduler.ended.get(&state).copied().unwrap_or(0));
    }
    let resident = Gauge::<u64, AtomicU64>::default();
    resident.set(fthost_files::kernel_figure("/proc/self/status", "VmRSS:").unwrap_or_default().0);

    registry.register("capacity_bytes", "What the server shares out", capacity);
    registry.register("reserved_bytes", "What running jobs have reserved", reserved);
    registry.register("peak_reserved_bytes", "The most that was reserved at once", peak);
    registry.register("jobs", "Jobs that have not ended", jobs);
    registry.register("jobs_ended", "Jobs that have ended", ended);
    registry.register("server_resident_bytes", "The server's own memory", resident);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|cause| Error::failed(Reason::Internal, cause.to_string()))?;
    Ok(text)
}
