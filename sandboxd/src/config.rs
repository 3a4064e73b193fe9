//! The config file, and the flags that override it. `packaging/config.toml` explains each key.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use guest_image::{Cache, Debian};
use hyper::http::uri::Authority;
use sandboxd_cli::{FIX, LocalDaemon};
use sandboxd_cluster::S3Settings;
use sandboxd_common::{
    BaseSettings, BuildSettings, Limits, PauseSettings, PoolSettings, SleepSettings, StartSettings,
};
use sandboxd_net::egress;
use sandboxd_runtime::{Choice, ContainerSettings, Download, Host};
use sandboxd_server::ClientLimits;
use serde::Deserialize;

use crate::data_dir::DataDir;
use crate::{otlp, tls};

const USUAL_FILE: &str = "/etc/sandboxd/config.toml";
/// Lets nodes share one file of settings.
const ADVERTISE_VARIABLE: &str = "SANDBOXD_ADVERTISE";
/// Leaves room above it for a uid for each slot and each browser.
const MAX_FIRST_UID: u32 = 2_140_000_000;
/// A node's pager runs as `first_uid` plus this.
pub const PAGER_UID: u32 = BROWSER_UIDS - 1;
/// Volumes' files belong to `first_uid` plus this, and their servers run as it.
pub const VOLUME_UID: u32 = BROWSER_UIDS - 2;
/// The converters of layers run as `first_uid` plus this, and the uids after it.
pub const CONVERTER_UIDS: u32 = VOLUME_UID - sandboxd_converter::MAX_CONVERSIONS;
/// Browser n runs as `first_uid` plus this plus n.
pub const BROWSER_UIDS: u32 = 1_000_000;

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// A TOML file of settings, which flags override [default: /etc/sandboxd/config.toml, if it
    /// exists]
    #[arg(long, global = true, env = "SANDBOXD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Holds the database, the templates and the sandboxes' disks [default: /var/lib/sandboxd]
    #[arg(long, global = true, env = "SANDBOXD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

/// For the commands that build or run guests.
#[derive(Debug, clap::Args)]
pub struct HostOptions {
    #[command(flatten)]
    options: Options,
    /// Holds downloads and built images [default: /var/cache/sandboxd]
    #[arg(long, env = "SANDBOXD_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// auto, cloud-hypervisor, qemu, or container, which shares the host's kernel [default: auto]
    #[arg(long)]
    runtime: Option<Choice>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data_dir: PathBuf,
    pub cache_dir: PathBuf,
    pub listen: SocketAddr,
    /// Sandboxes' ports are at `<port>-<id>.<domain>`.
    pub domain: Option<String>,
    pub runtime: Choice,
    pub cloud_hypervisor: Download,
    pub debian_mirrors: Vec<String>,
    pub python_index: Option<String>,
    /// The egress processes run as this uid, and slot n as this plus 1 plus n.
    pub first_uid: u32,
    /// With `s3.bucket`, this makes the daemon a node of a cluster.
    pub database_url: Option<String>,
    /// Has the URL in its place, for those who keep passwords apart.
    database_url_file: Option<PathBuf>,
    /// A single node makes one in its data folder if this is none.
    pub encryption_key_file: Option<PathBuf>,
    pub s3: S3Settings,
    pub cluster: sandboxd_cluster::Settings,
    pub base: BaseSettings,
    pub start: StartSettings,
    pub pause: PauseSettings,
    pub sleep: SleepSettings,
    pub pool: PoolSettings,
    pub limits: Limits,
    pub builds: BuildSettings,
    pub browser: browser_pool::Settings,
    pub volumes: sandboxd_volumes::Settings,
    pub container: ContainerSettings,
    pub clients: ClientLimits,
    pub egress: egress::Settings,
    pub events: sandboxd_events::Settings,
    pub otlp: otlp::Settings,
    pub tls: tls::Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data_dir: "/var/lib/sandboxd".into(),
            cache_dir: "/var/cache/sandboxd".into(),
            listen: (Ipv4Addr::LOCALHOST, 3000).into(),
            domain: None,
            runtime: Choice::Auto,
            cloud_hypervisor: Download::default(),
            debian_mirrors: Vec::new(),
            python_index: None,
            // Above the ranges that systemd and subordinate ids use.
            first_uid: 1_900_000_000,
            database_url: None,
            database_url_file: None,
            encryption_key_file: None,
            s3: S3Settings::default(),
            cluster: sandboxd_cluster::Settings::default(),
            base: BaseSettings::default(),
            start: StartSettings::default(),
            pause: PauseSettings::default(),
            sleep: SleepSettings::default(),
            pool: PoolSettings::default(),
            limits: Limits::default(),
            builds: BuildSettings::default(),
            browser: browser_pool::Settings::default(),
            volumes: sandboxd_volumes::Settings::default(),
            container: ContainerSettings::default(),
            clients: ClientLimits::default(),
            egress: egress::Settings::default(),
            events: sandboxd_events::Settings::default(),
            otlp: otlp::Settings::default(),
            tls: tls::Settings::default(),
        }
    }
}

impl Options {
    pub fn load(&self) -> Result<Config> {
        // Another data folder is another daemon's, which must not take this one's port and uids.
        let usual = Some(Path::new(USUAL_FILE)).filter(|it| self.data_dir.is_none() && it.exists());
        let mut config = match self.config.as_deref().or(usual) {
            None => Config::default(),
            Some(path) => std::fs::read(path)
                .map_err(anyhow::Error::from)
                .and_then(|bytes| String::from_utf8(bytes).ok().context("save it as UTF-8"))
                .and_then(|text| Config::parse(&text))
                .with_context(|| format!("reading the config {}", path.display()))?,
        };
        config.data_dir = self.data_dir.clone().unwrap_or(config.data_dir);
        Ok(config)
    }

    fn data(&self) -> Result<DataDir> {
        DataDir::existing(&self.load()?.data_dir).map_err(|why| {
            // Its other error ends with advice of its own.
            let or = if why.is::<std::io::Error>() { "" } else { "or " };
            anyhow!("{why:#}; {or}{FIX}")
        })
    }
}

impl LocalDaemon for Options {
    fn is_named(&self) -> bool {
        self.config.is_some() || self.data_dir.is_some()
    }

    fn url(&self) -> Result<String> {
        Ok(self.data()?.endpoint()?.url)
    }

    fn first_key(&self) -> Result<String> {
        self.data()?.first_key()
    }

    fn operator_key(&self) -> Result<String> {
        self.data()?.operator_key()
    }
}

impl HostOptions {
    pub fn load(&self) -> Result<Config> {
        let mut config = self.options.load()?;
        config.cache_dir =
            std::path::absolute(self.cache_dir.as_ref().unwrap_or(&config.cache_dir))?;
        config.runtime = self.runtime.unwrap_or(config.runtime);
        Ok(config)
    }
}

impl Config {
    fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text).map_err(|error| explain(text, &error))?;
        if let Some(path) = &config.database_url_file {
            ensure!(
                config.database_url.is_none(),
                "give database_url or database_url_file, not both"
            );
            let url = std::fs::read_to_string(path)
                .with_context(|| format!("reading {} (database_url_file)", path.display()))?;
            config.database_url = Some(url.trim_start_matches('\u{feff}').trim().into());
        }
        if let (Some(_), Ok(address)) = (&config.database_url, std::env::var(ADVERTISE_VARIABLE)) {
            config.cluster.advertise = Some(address);
        }
        config.base.check()?;
        config.limits.check()?;
        config.pause.check(&config.start)?;
        config.sleep.check()?;
        config.builds.check()?;
        config.browser.check()?;
        config.volumes.check()?;
        config.clients.check()?;
        config.otlp.check()?;
        config.cloud_hypervisor.check()?;
        ensure!(
            (65_536..=MAX_FIRST_UID).contains(&config.first_uid),
            "first_uid must be from 65536 to {MAX_FIRST_UID}"
        );
        ensure!(
            (65_536..=MAX_FIRST_UID).contains(&config.container.first_id),
            "container.first_id must be from 65536 to {MAX_FIRST_UID}"
        );
        ensure!(
            config.database_url.is_some() == config.s3.bucket.is_some(),
            "a cluster needs both database_url and s3.bucket"
        );
        match config.database_url {
            Some(_) => config.cluster.check()?,
            None => ensure!(
                config.cluster == Default::default() && config.s3 == Default::default(),
                "the settings below [cluster] and [s3] need database_url and s3.bucket"
            ),
        }
        if let Some(domain) = &config.domain {
            let is_host = domain.parse::<Authority>().is_ok() && !domain.contains(['@', '*']);
            ensure!(
                is_host,
                "domain must be a host name with an optional port, such as sbx.example.com, not \
                 '{domain}'"
            );
        }
        Ok(config)
    }

    /// What this host offers, with Cloud Hypervisor fetched if it is wanted. It takes root.
    pub fn host(&self) -> Host {
        Host::probe().fetching(self.runtime, &self.cache(), &self.cloud_hypervisor)
    }

    /// The domain, without its port.
    pub fn domain_name(&self) -> &str {
        // Browsers and curl send every name under `localhost` to loopback.
        let domain = self.domain.as_deref().unwrap_or("sbx.localhost");
        domain.split(':').next().unwrap_or_default()
    }

    /// Whether browsers run in VMs, where sandboxes run on this hypervisor.
    pub fn has_browser_vms(&self, hypervisor: &sandboxd_snapshot::Hypervisor) -> Result<bool> {
        let has_vms = hypervisor.isolation() == sandboxd_snapshot::Isolation::Vm;
        match self.browser.isolation {
            browser_pool::Isolation::Auto => Ok(has_vms && !hypervisor.is_emulated()),
            browser_pool::Isolation::Jail => Ok(false),
            browser_pool::Isolation::Vm => {
                ensure!(
                    has_vms,
                    "browser.isolation can't be \"vm\" where sandboxes are containers"
                );
                Ok(true)
            }
        }
    }

    pub fn cache(&self) -> Cache {
        Cache::new(self.cache_dir.clone())
    }

    pub fn debian(&self) -> Debian {
        Debian { mirrors: self.debian_mirrors.clone(), python_index: self.python_index.clone() }
    }
}

/// It adds no value but an address to what the parser quotes: a mirror's URL may hold a password.
fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let span = error.span().unwrap_or_default();
    let before = text.get(..span.start).unwrap_or_default();
    let (above, _) = before.rsplit_once('\n').unwrap_or_default();
    let section = above.lines().rev().find(|line| line.starts_with('['));
    let section = section.and_then(|line| line.split_inclusive(']').next());
    let place = section.map(|name| format!(", below {name}")).unwrap_or_default();
    let message =
        ["u32", "u64", "usize"].iter().fold(error.message().trim().to_owned(), |it, name| {
            it.replace(&format!("expected {name}"), "expected a whole number")
        });
    let fix = if text.parse::<toml::Table>().is_err() {
        "; give each setting once, as name = 1 or name = \"text\"".into()
    } else if message.contains("socket address") {
        "; use an IP address and a port, such as \"127.0.0.1:3000\"".into()
    } else if message.contains("IP address") {
        format!(
            " in {}; a range is like \"10.0.0.0/8\", and a DNS server like \"10.0.0.1\"",
            text.get(span).unwrap_or_default()
        )
    } else {
        String::new()
    };
    anyhow!("line {}{place}: {message}{fix}", before.matches('\n').count() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_any_other() {
        let config = Config::parse("\u{feff}runtime = \"QEMU\"\r\n[base]\r\ncpus = 4\r\n").unwrap();
        assert_eq!(
            (config.runtime, config.base.cpus, config.base.memory_mib),
            (Choice::Qemu, Some(4), 512)
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("lisen = \"x\"", "unknown field `lisen`"),
            (
                "[limits]\nsandbox = 1",
                "line 2, below [limits]: unknown field `sandbox`, expected one of `sandboxes`",
            ),
            ("listen = 127.0.0.1:3000", "name = \"text\""),
            ("listen = \"localhost:3000\"", "an IP address and a port"),
            ("[base]\nmemory_mib = \"1G\"", "expected a whole number"),
            ("runtime = \"docker\"", "no runtime 'docker'"),
            ("domain = \"https://a.org\"", "'https://a.org'"),
            ("[base]\nmemory_mib = 1", "base.memory_mib"),
            ("[egress]\nallow = [\"10.0.0.0/33\"]", "10.0.0.0/33"),
            ("[egress]\ndns_servers = [\"dns.example\"]", "dns.example"),
            ("cloud_hypervisor.url = \"/opt/ch\"", "a local file goes on PATH"),
            ("cloud_hypervisor.sha256 = \"448af3\"", "64 hex digits"),
            ("clients.buffer_mib = 1", "at least 16"),
            ("first_uid = 0", "first_uid"),
            ("database_url = \"postgres://db\"", "s3.bucket"),
            ("[cluster]\nname = \"a\"", "need database_url"),
            ("database_url = \"postgres://db\"\ns3.bucket = \"b\"", "set cluster.listen"),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn the_packaged_file_shows_the_defaults() {
        let with = |is_wanted: fn(&str) -> bool| {
            let lines = include_str!("../../packaging/config.toml").lines();
            let open = |line: &'static str| match line.starts_with("# ") || !is_wanted(line) {
                true => line,
                false => line.trim_start_matches('#'),
            };
            format!("{:?}", Config::parse(&lines.map(open).collect::<Vec<_>>().join("\n")).unwrap())
        };
        let defaults = format!("{:?}", Config::default());
        assert_eq!(with(|line| !line.contains("default:")), defaults);
        assert_ne!(with(|line| !line.contains("database_url_file")), defaults);
    }
}
