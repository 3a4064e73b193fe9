//! Where and how the daemon and its helpers log.

use std::io::IsTerminal;

use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::otlp::Exporters;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object to a line
    Json,
}

const USUAL_FILTER: &str =
    "info,sqlx=error,hickory=error,netlink=error,fuser=error,object_store=warn";

impl LogFormat {
    pub fn install(self) {
        self.install_with(USUAL_FILTER, None);
    }

    pub fn install_exporting(self, exporters: Option<&Exporters>) {
        self.install_with(USUAL_FILTER, exporters);
    }

    pub fn install_with(self, usual_filter: &str, exporters: Option<&Exporters>) {
        let filter = std::env::var("SANDBOXD_LOG").unwrap_or_else(|_| usual_filter.into());
        // A closed standard error is no reason to panic.
        let logs = fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
        let logs = match self {
            Self::Text => {
                logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).boxed()
            }
            Self::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let mut layers = vec![logs.with_filter(EnvFilter::new(&filter)).boxed()];
        layers.extend(exporters.map(|it| it.layer(&filter).boxed()));
        tracing_subscriber::registry().with(layers).init();
    }
}
