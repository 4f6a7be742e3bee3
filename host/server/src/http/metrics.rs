//! The Prometheus endpoint.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use fthost_types::{Error, Reason, Result};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::AppState;
use super::response::ApiResult;
use crate::api::State::{Cancelled, Failed, Interrupted, Queued, Running, Succeeded};
use crate::app::App;

/// The label set of a metric that has one label, as its name and its value.
type Labels = [(&'static str, String); 1];
type GaugeFamily = Family<Labels, Gauge<u64, AtomicU64>>;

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
    let text = app.blocking(encode).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

/// Takes a snapshot of the server's metrics, in the OpenMetrics text format.
fn encode(app: &Arc<App>) -> Result<String> {
    let scheduler = app.scheduler();
    let active_jobs = app.store.active_jobs()?;

    let capacity = GaugeFamily::default();
    let reserved = GaugeFamily::default();
    let peak = GaugeFamily::default();
    for (pool, history) in app.machine.pools().zip(&scheduler.histories) {
        let labels = [("device", pool.name.clone())];
        capacity.get_or_create(&labels).set(pool.capacity.0);
        reserved.get_or_create(&labels).set(history.reserved().0);
        peak.get_or_create(&labels).set(history.peak.0);
    }

    let jobs = GaugeFamily::default();
    for state in [Queued, Running] {
        let count = active_jobs.iter().filter(|job| job.state == state).count();
        jobs.get_or_create(&[("state", state.name().to_owned())]).set(count as u64);
    }
    let ended = Family::<Labels, Counter>::default();
    for state in [Succeeded, Failed, Cancelled, Interrupted] {
        let count = scheduler.ended_counts.get(&state).copied().unwrap_or(0);
        ended.get_or_create(&[("state", state.name().to_owned())]).inc_by(count);
    }

    let resident = Gauge::<u64, AtomicU64>::default();
    resident.set(fthost_files::read_memory_stat("/proc/self/status", "VmRSS:").unwrap_or_default().0);

    let mut registry = Registry::with_prefix("fthost");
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
