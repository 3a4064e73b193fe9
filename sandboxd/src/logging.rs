//! Where and how the daemon and its helpers log.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object to a line
    Json,
}

impl LogFormat {
    pub fn install(self) {
        self.install_with(
            "info,sqlx=error,hickory=error,netlink=error,fuser=error,object_store=warn",
        );
    }

    pub fn install_with(self, usual_filter: &str) {
        let filter = std::env::var("SANDBOXD_LOG").unwrap_or_else(|_| usual_filter.into());
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(filter))
            .with_writer(std::io::stderr);
        // A closed standard error is no reason to panic.
        let logs = logs.log_internal_errors(false);
        match self {
            Self::Text => logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init(),
            Self::Json => logs.json().flatten_event(true).with_span_list(false).init(),
        }
    }
}
