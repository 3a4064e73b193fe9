//! Exports the daemon's log, its events and a span for each request, by OTLP over HTTP.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use opentelemetry::trace::TracerProvider;
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_otlp::{LogExporter, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use serde::Deserialize;
use tracing_subscriber::{EnvFilter, Layer, Registry};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A collector's URL, to which `/v1/traces` and `/v1/logs` are added.
    pub endpoint: Option<String>,
    pub headers: HashMap<String, String>,
}

/// Dropping it sends what is left.
#[derive(Debug)]
pub struct Exporters {
    traces: SdkTracerProvider,
    logs: SdkLoggerProvider,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        let is_url = |it: &String| it.starts_with("http://") || it.starts_with("https://");
        ensure!(
            self.endpoint.as_ref().map_or(self.headers.is_empty(), is_url),
            "otlp.endpoint must be a collector's URL, such as http://localhost:4318"
        );
        Ok(())
    }

    /// It must not be called from async code, since the exporters' HTTP client blocks.
    pub fn start(&self) -> Result<Option<Exporters>> {
        let Some(endpoint) = self.endpoint.as_deref().map(|it| it.trim_end_matches('/')) else {
            return Ok(None);
        };
        let spans = SpanExporter::builder().with_http().with_headers(self.headers.clone());
        let spans = spans.with_endpoint(format!("{endpoint}/v1/traces")).build();
        let records = LogExporter::builder().with_http().with_headers(self.headers.clone());
        let records = records.with_endpoint(format!("{endpoint}/v1/logs")).build();
        let (spans, records) = spans.and_then(|it| Ok((it, records?))).context("reading [otlp]")?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = opentelemetry::KeyValue::new("host.name", host);
        let resource =
            Resource::builder().with_service_name("sandboxd").with_attribute(host).build();
        let traces = SdkTracerProvider::builder().with_resource(resource.clone());
        let logs = SdkLoggerProvider::builder().with_resource(resource);
        Ok(Some(Exporters {
            traces: traces.with_batch_exporter(spans).build(),
            logs: logs.with_batch_exporter(records).build(),
        }))
    }
}

impl Exporters {
    /// `filter` is that of the daemon's own log.
    pub fn layer(&self, filter: &str) -> impl Layer<Registry> + use<> {
        let spans = tracing_opentelemetry::layer().with_tracer(self.traces.tracer("sandboxd"));
        let spans = spans.with_location(false).with_threads(false).with_tracked_inactivity(false);
        // What the exporters themselves log would be exported without end.
        let logs = format!("{filter},events=debug,opentelemetry=off,hyper=off,reqwest=off");
        let logs = OpenTelemetryTracingBridge::new(&self.logs).with_filter(EnvFilter::new(logs));
        spans.with_filter(EnvFilter::new("requests=debug")).and_then(logs)
    }
}

impl Drop for Exporters {
    fn drop(&mut self) {
        // A collector that is down must not keep the daemon from stopping.
        let _ = (self.traces.shutdown(), self.logs.shutdown());
    }
}
