//! Configures a namespace: its routes and firewall rules once, and a new tap or veth for each
//! guest.

use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use guest_protocol::{GATEWAY_IP, GATEWAY_MAC, GUEST_IP, GUEST_MAC, NET_SYSCTLS, PREFIX_LEN};
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVeth};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder};

use super::{INTERCEPT, Namespace, TAP};

const ETHERNET: &str = "eth0";
const LOOPBACK_INDEX: u32 = 1;

type End = (Ipv4Addr, [u8; 6]);
const GATEWAY: End = (GATEWAY_IP, GATEWAY_MAC);
const GUEST: End = (GUEST_IP, GUEST_MAC);

/// Disables IPv6 on links that are created later. Loopback keeps `::1`.
const NO_IPV6: (&str, &str) = ("ipv6/conf/default/disable_ipv6", "1");

/// How many seconds a connection to the guest is silent before the host probes it.
const PROBE_DELAY: &str = "ipv4/tcp_keepalive_time";
const PROBE_SOON: (&str, &str) = (PROBE_DELAY, "20");
const PROBE_LATE: (&str, &str) = (PROBE_DELAY, "600");

const SYSCTLS: &[(&str, &str)] = &[
    PROBE_SOON,
    // A guest that waits for its turn to run accepts a connection minutes later.
    ("ipv4/tcp_syn_retries", "12"),
    ("ipv4/ip_forward", "0"),
    // Every address is local here, so the kernel would answer each ping itself.
    ("ipv4/icmp_echo_ignore_all", "1"),
    // A closed connection must leave no state that the slot's next guest could run into.
    ("ipv4/tcp_max_tw_buckets", "0"),
    ("ipv4/tcp_no_metrics_save", "1"),
    // The host pays for what waits in these sockets, and the hop to a guest is too short to need
    // large buffers.
    ("ipv4/tcp_rmem", "4096 131072 524288"),
    ("ipv4/tcp_wmem", "4096 16384 524288"),
    ("ipv6/conf/all/disable_ipv6", "1"),
    NO_IPV6,
];

impl Namespace {
    /// Creates a namespace in which all of a guest's TCP, UDP and pings, to any address, are
    /// delivered to the egress sockets. `nft` is the path of the `nft` program.
    ///
    /// The rules are the same for every guest, and use no connection tracking, so they hold no
    /// state that a guest could leave behind.
    pub async fn create(nft: &Path) -> Result<Self> {
        let nft = nft.to_owned();
        let namespace = tokio::task::spawn_blocking(move || -> Result<Self> {
            let namespace = Self::empty().context("creating a network namespace")?;
            namespace
                .enter(|| apply_sysctls(SYSCTLS))
                .context("setting the namespace's sysctls")?;
            namespace.load_rules(&nft).context("loading the namespace's nftables rules")?;
            Ok(namespace)
        })
        .await??;

        let netlink = namespace.bring_up_loopback().await?;
        let everything_is_local = RouteMessageBuilder::<Ipv4Addr>::new()
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .output_interface(LOOPBACK_INDEX)
            .build();
        netlink.route().add(everything_is_local).execute().await.context("adding the route")?;
        Ok(namespace)
    }

    /// Creates a namespace whose only link is loopback.
    pub async fn closed() -> Result<Self> {
        let namespace = tokio::task::spawn_blocking(Self::empty)
            .await?
            .context("creating a network namespace")?;
        namespace.bring_up_loopback().await?;
        Ok(namespace)
    }

    /// Delays the keepalive probes of all connections to the guest, or stops doing so. They would
    /// wake a guest that sleeps, and break the streams of one that is frozen.
    pub fn hold_probes(&self, is_held: bool) -> io::Result<()> {
        self.enter(|| apply_sysctls(&[if is_held { PROBE_LATE } else { PROBE_SOON }]))
    }

    async fn bring_up_loopback(&self) -> Result<Handle> {
        let (netlink, loopback) =
            (self.netlink()?, LinkUnspec::new_with_index(LOOPBACK_INDEX).up().build());
        netlink.link().set(loopback).execute().await.context("bringing up loopback")?;
        Ok(netlink)
    }

    /// Creates the tap. The kernel destroys it, with its queue, counters and settings, when the VMM
    /// that holds the returned descriptor exits.
    pub async fn create_tap(&self) -> Result<OwnedFd> {
        let (tap, index) = self.enter(open_tap).context("creating a tap through /dev/net/tun")?;
        bring_up(&self.netlink()?, index, GATEWAY, GUEST).await.context("setting up the tap")?;
        Ok(tap)
    }

    /// Connects a container's empty namespace to this one, by a veth pair that takes the tap's
    /// name.
    pub async fn create_veth(&self, guest: &Self) -> Result<()> {
        let settings = [&[NO_IPV6][..], &NET_SYSCTLS].concat();
        guest.enter(|| apply_sysctls(&settings)).context("setting its sysctls")?;
        let (outside, inside) = (self.netlink()?, guest.bring_up_loopback().await?);
        let peer = LinkUnspec::new_with_name(ETHERNET).setns_by_fd(guest.0.as_raw_fd()).build();
        let pair = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(InfoKind::Veth)
            .name(TAP)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        outside.link().add(pair.build()).execute().await.context("creating a veth")?;
        let index = |side: &Self, name| side.enter(|| Ok(if_nametoindex(name)?));
        bring_up(&inside, index(guest, ETHERNET)?, GUEST, GATEWAY).await?;
        bring_up(&outside, index(self, TAP)?, GATEWAY, GUEST).await?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(GATEWAY_IP).build();
        inside.route().add(route).execute().await.context("adding the default route")?;
        // The end that came up first drops packets until the kernel rechecks its state, which this
        // query forces.
        inside.link().get().match_name(ETHERNET).execute().try_next().await?;
        Ok(())
    }

    /// Takes the veth down and renames it, so that another can take its name. Removing it would
    /// take about 30 ms, so it is left to disappear with its container's namespace.
    pub async fn retire_veth(&self) -> Result<()> {
        let (netlink, index) = (self.netlink()?, self.enter(|| Ok(if_nametoindex(TAP)?))?);
        let link = || LinkUnspec::new_with_index(index);
        for change in [link().down(), link().name(format!("aside{index}"))] {
            netlink
                .link()
                .set(change.build())
                .execute()
                .await
                .context("renaming an unused veth")?;
        }
        Ok(())
    }

    /// Removes the veth, if there is one. A veth outlives its container briefly, or for as long as
    /// a socket in the container lingers.
    pub async fn remove_veth(&self) -> Result<()> {
        let find = || self.enter(|| Ok(if_nametoindex(TAP)?));
        if let Ok(index) = find() {
            let removed = self.netlink()?.link().del(index).execute().await;
            // It may have gone by itself meanwhile.
            if find().is_ok() {
                removed.context("removing the veth")?;
            }
        }
        Ok(())
    }

    fn netlink(&self) -> io::Result<Handle> {
        let (connection, handle, _) = self.enter(rtnetlink::new_connection)?;
        // This ends when the handle is dropped.
        tokio::spawn(connection);
        Ok(handle)
    }

    fn load_rules(&self, nft: &Path) -> Result<()> {
        let rules = format!(
            r#"table ip sandboxd {{
                chain guest {{
                    type filter hook prerouting priority mangle; policy drop;
                    iifname "lo" accept
                    ip saddr != {GUEST_IP} drop
                    meta l4proto {{ tcp, udp }} tproxy to {INTERCEPT} accept
                    meta l4proto tcp accept
                    icmp type echo-request accept
                }}
            }}
            "#
        );
        let mut command = Command::new(nft);
        command.args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.enter(|| command.spawn())?;
        child.stdin.take().context("nft has no stdin")?.write_all(rules.as_bytes())?;
        let output = child.wait_with_output()?;
        ensure!(
            output.status.success(),
            "the kernel needs nf_tables and nft_tproxy; nft said: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

async fn bring_up(netlink: &Handle, index: u32, own: End, other: End) -> Result<()> {
    let link = LinkUnspec::new_with_index(index).address(own.1.into()).up().build();
    netlink.link().set(link).execute().await.context("bringing it up")?;
    let address = netlink.address().add(index, own.0.into(), PREFIX_LEN);
    address.execute().await.context("setting its address")?;
    let neighbour = netlink.neighbours().add(index, other.0.into()).link_layer_address(&other.1);
    neighbour.execute().await.context("adding its neighbour")
}

fn apply_sysctls(settings: &[(&str, &str)]) -> io::Result<()> {
    for (name, value) in settings {
        match fs::write(format!("/proc/sys/net/{name}"), value) {
            // A kernel without IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound && name.starts_with("ipv6") => {}
            other => other?,
        }
    }
    Ok(())
}

/// Returns the new tap and its interface index.
fn open_tap() -> io::Result<(OwnedFd, u32)> {
    Ok((sandboxd_sys::tap::create(TAP)?, if_nametoindex(TAP)?))
}
