//! The cluster's part of the config file. `packaging/config.toml` explains each key.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use axum::http::uri::Authority;
use sandboxd_common::seconds;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The default is the host's name at the time when the node first joins.
    pub name: Option<String>,
    /// The default is port 3001 of the address that it advertises.
    pub listen: Option<SocketAddr>,
    /// Where other nodes reach `listen`, if not at that very address.
    pub advertise: Option<String>,
    /// Where clients reach this very node, if they can.
    pub url: Option<String>,
    pub lease_seconds: u32,
    pub fetch: Fetch,
    /// How long to wait before fetching the rest of a snapshot, so that a start has the link to
    /// itself.
    pub fill_after_seconds: u32,
    /// How long a node keeps a durable snapshot that none of its sandboxes needs.
    pub cache_seconds: u32,
    /// How long the bucket keeps what nothing needs, for the sake of the database's backups.
    pub keep_deleted_seconds: u32,
    /// How long a node that stops waits for its snapshots to reach the bucket.
    pub last_upload_seconds: u32,
    pub shared_pool: Option<PathBuf>,
    pub shared_device: Option<PathBuf>,
    pub rdma_device: Option<String>,
    /// How much of its files a node may pin in memory, for others to read by RDMA.
    pub rdma_mib: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fetch {
    OnDemand,
    /// A start waits for all that it might touch.
    First,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct S3Settings {
    pub bucket: Option<String>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            listen: None,
            advertise: None,
            url: None,
            lease_seconds: 60,
            fetch: Fetch::OnDemand,
            fill_after_seconds: 3,
            cache_seconds: 24 * 3600,
            keep_deleted_seconds: 7 * 24 * 3600,
            last_upload_seconds: 300,
            shared_pool: None,
            shared_device: None,
            rdma_device: None,
            rdma_mib: 4096,
        }
    }
}

const USUAL_PORT: u16 = 3001;

impl Settings {
    pub fn check(&self) -> Result<()> {
        ensure!(
            (4..=3600).contains(&self.lease_seconds),
            "cluster.lease_seconds must be from 4 to 3600"
        );
        ensure!(
            self.shared_pool.as_ref().is_none_or(|path| path.is_absolute()),
            "cluster.shared_pool must be an absolute path"
        );
        let is_origin = |url: Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|it| !it.as_str().contains('@'))
                && url.path_and_query().is_none_or(|it| it == "/")
        };
        ensure!(
            self.url.as_ref().is_none_or(|url| url.is_ascii() && url.parse().is_ok_and(is_origin)),
            "cluster.url must be like \"https://node-1.example.com:3000\", with no path"
        );
        self.advertised().map(drop)
    }

    pub fn lease(&self) -> Duration {
        seconds(self.lease_seconds)
    }

    /// Where to listen for the other nodes. It may block to resolve a name.
    pub fn bind_address(&self) -> Result<SocketAddr> {
        if let Some(listen) = self.listen {
            return Ok(listen);
        }
        let advertised = self.advertised()?;
        let is_literal = advertised.parse::<SocketAddr>().is_ok();
        // Debian gives a host's own name a loopback address, which no other node reaches.
        let mut found = advertised.to_socket_addrs().into_iter().flatten();
        let address = found.find(|it| is_literal || !it.ip().is_loopback());
        let unknown =
            || format!("'{advertised}' has no address for others here; set cluster.listen");
        Ok((address.with_context(unknown)?.ip(), USUAL_PORT).into())
    }

    pub(crate) fn advertised(&self) -> Result<String> {
        let Some(address) = &self.advertise else {
            let listen = self.listen.filter(|it| !it.ip().is_unspecified() && it.port() > 0);
            return listen.map(|it| it.to_string()).context(
                "other nodes need this one's address: set cluster.listen to it, such as \
                 \"10.0.0.5:3001\", or set cluster.advertise",
            );
        };
        if let Ok(ip) = address.parse::<IpAddr>() {
            return Ok(SocketAddr::new(ip, USUAL_PORT).to_string());
        }
        ensure!(
            address.parse::<Authority>().is_ok_and(|it| it.port().is_some())
                && !address.contains('@'),
            "cluster.advertise must be an IP address, or a host and a port such as \"node-1:3001\", \
             not '{address}'"
        );
        Ok(address.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_port_binds_only_the_advertised_address() {
        let bind = |advertise: &str, listen: Option<&str>| {
            let (advertise, listen) =
                (Some(advertise.into()), listen.map(|it| it.parse().unwrap()));
            let found = Settings { advertise, listen, ..Settings::default() }.bind_address();
            found.map(|it| it.to_string()).ok()
        };
        assert_eq!(bind("10.0.0.5:4000", None).unwrap(), "10.0.0.5:3001");
        assert_eq!(bind("10.0.0.5:4000", Some("0.0.0.0:1")).unwrap(), "0.0.0.0:1");
        assert_eq!(bind("fd00::5", None).unwrap(), "[fd00::5]:3001");
        assert_eq!(bind("localhost:3001", None), None);
    }
}
