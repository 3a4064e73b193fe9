//! The guest's first process. It mounts the root, then serves E2B's envd protocol to users and
//! a control protocol to the daemon.
//!
//! In a container, the host has already set up the root and the network, and the agent doesn't
//! configure the kernel.
//!
//! Being PID 1 keeps it answering: the kernel delivers it no fatal signal and never picks it when
//! memory runs out, and its code lies in the initramfs, which can't be paged out.

mod agent;
mod boot;
mod build;
mod compare;
mod connect;
mod control;
mod envd;
mod error;
mod files;
mod hosts;
mod identity;
mod idle;
mod journal;
mod metrics;
mod pmem;
mod power;
mod process;
mod quiesce;
mod reactor;
mod server;
mod users;
mod virtio_pci;
mod volumes;
mod write_cache;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use guest_protocol::container::AGENT;
use guest_protocol::{CONTROL_PORT, ENVD_PORT, GUEST_IP};

use crate::agent::{Agent, Platform};

fn main() -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "this program is the init of a sandboxd guest and runs nowhere else"
    );
    let platform =
        match std::env::args().nth(1).filter(|_| std::fs::exists(AGENT).is_ok_and(|it| it)) {
            Some(size) => {
                process::reset_signals()?;
                boot::set_up_container()?;
                Platform::Container(serde_json::from_str(&size)?)
            }
            None => {
                let (disk, root) = boot::prepare()?;
                process::set_up_cgroups()?;
                Platform::Vm(disk, root)
            }
        };

    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // Threads that the template started stay, so that no clone pays to start its own.
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .max_blocking_threads(64)
        .build()?
        .block_on(serve(platform))
}

async fn serve(platform: Platform) -> Result<()> {
    let agent = Arc::new(Agent::new(platform)?);
    if agent.vm.is_some() {
        boot::connect_network().await?;
    }
    let envd = server::listen(Ipv4Addr::UNSPECIFIED, ENVD_PORT)?;
    let control = server::listen(GUEST_IP, CONTROL_PORT)?;
    if agent.vm.is_none() {
        // The container's supervisor takes the closing of stderr to mean that the agent is ready.
        rustix::stdio::dup2_stderr(std::io::stdout())?;
    }
    let anyone = |peer| Some(agent.lifetime_of(peer));
    let envd = server::serve(&envd, envd::router(agent.clone()), anyone);
    tokio::select! {
        never = envd => match never {},
        error = control::serve(control, agent.clone()) => match error? {},
        error = agent.metrics.keep_sampling() => match error? {},
        error = agent.processes.reaper.run() => Err(error.into()),
        how = power::requested() => match power::shut_down(how?, agent.vm.is_some())? {},
    }
}
