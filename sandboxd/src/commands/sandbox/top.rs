//! `sandboxd top`.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use super::attach::terminal_size;
use crate::client::{Client, items, text};
use crate::commands::print;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Top {
    /// Print it once, as is done when stdout is no terminal
    #[arg(long, visible_alias = "no-stream")]
    once: bool,
    /// Print a JSON list, once
    #[arg(long)]
    json: bool,
}

impl Top {
    pub async fn run(self, client: &Client) -> Result<()> {
        let is_live = !self.once && std::io::stdout().is_terminal();
        let (mut before, mut then) = (client.overview().await?, Instant::now());
        loop {
            tokio::time::sleep(INTERVAL).await;
            let now = client.overview().await?;
            let seconds = std::mem::replace(&mut then, Instant::now()).elapsed().as_secs_f64();
            let running = with_cpu_use(&before, &now, seconds);
            if self.json {
                return print::json(&running);
            } else if !is_live {
                return show(&running, usize::MAX);
            }
            write!(std::io::stdout(), "\x1b[H\x1b[J")?;
            show(&running, usize::from(terminal_size().rows).saturating_sub(4))?;
            before = now;
        }
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

/// Those that have a VM, the busiest first.
fn with_cpu_use(before: &Value, now: &Value, seconds: f64) -> Vec<Value> {
    let measure = |mut sandbox: Value| {
        let earlier =
            items(&before["sandboxes"]).iter().find(|it| it["sandboxID"] == sandbox["sandboxID"]);
        let cpu = |it: &Value| it["usage"]["cpuSeconds"].as_f64();
        let used = cpu(&sandbox).zip(earlier.and_then(cpu)).map_or(0.0, |(now, then)| now - then);
        sandbox["usage"]["cpuPercent"] = (used.max(0.0) / seconds * 100.0).round().into();
        sandbox
    };
    let running = items(&now["sandboxes"]).iter().filter(|it| it["usage"].is_object());
    let mut running: Vec<_> = running.cloned().map(measure).collect();
    running.sort_by(|a, b| {
        number(&b["usage"]["cpuPercent"]).total_cmp(&number(&a["usage"]["cpuPercent"]))
    });
    running
}

fn show(running: &[Value], most: usize) -> Result<()> {
    let mib = |bytes: f64| format!("{:.1} MiB", bytes / f64::from(1 << 20));
    let row = |it: &Value| {
        let usage = |name| number(&it["usage"][name]);
        [
            text(&it["sandboxID"]).to_owned(),
            text(&it["templateID"]).to_owned(),
            format!("{}%", usage("cpuPercent")),
            mib(usage("privateBytes")),
            mib(usage("guestSharedBytes")),
            format!("{} MiB", it["memoryMB"]),
        ]
    };
    let head = ["ID", "TEMPLATE", "CPU", "PRIVATE", "SHARED", "SIZE"];
    print::table(head, running.iter().take(most).map(row))?;
    let sum = |name| mib(running.iter().fold(0.0, |sum, it| sum + number(&it["usage"][name])));
    let (count, held, saved) = (running.len(), sum("proportionalBytes"), sum("savedBytes"));
    print::line(&format!("\n{count} running, in {held}; sharing saves {saved}"))
}
