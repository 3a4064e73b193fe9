//! `sandboxd port-forward`.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use sandboxd_client::{Client, Guest};
use tokio::net::{TcpListener, TcpStream};

use super::keep_alive::{keeping_alive, wake};
use crate::print;

#[derive(Debug, clap::Args)]
pub struct PortForward {
    /// An id, or the start of one
    sandbox: String,
    /// A port of the sandbox, after a local one if that differs. The local port 0 takes a free one
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// The local address to listen on. Whoever can reach it needs no key
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let pair = local.parse().ok().zip(remote.parse().ok().filter(|&port| port > 0));
    pair.ok_or("give a port from 1 to 65535, such as 5432, or two, such as 15432:5432")
}

impl PortForward {
    /// Runs until it is interrupted.
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut listeners = Vec::new();
        for (local, remote) in self.ports {
            let listener = TcpListener::bind((self.address, local)).await;
            listeners
                .push((listener.with_context(|| format!("listening on port {local}"))?, remote));
        }
        let guest = wake(client, &self.sandbox).await?;
        for (listener, remote) in &listeners {
            print::line(&format!("{} -> {remote}", listener.local_addr()?))?;
        }
        let serving = listeners.into_iter().map(|(listener, port)| accept(listener, &guest, port));
        keeping_alive(&guest, try_join_all(serving)).await.map(drop)
    }
}

async fn accept(listener: TcpListener, guest: &Guest, port: u16) -> Result<Infallible> {
    loop {
        let ((connection, _), guest) = (listener.accept().await?, guest.clone());
        tokio::spawn(async move {
            if let Err(error) = forward(connection, &guest, port).await {
                print::complain(&error);
            }
        });
    }
}

async fn forward(mut connection: TcpStream, guest: &Guest, port: u16) -> Result<()> {
    connection.set_nodelay(true)?;
    let mut tunnel = guest.client.tunnel(&guest.id, port).await?;
    // Either side learns of a failure when its connection closes.
    let _ = tokio::io::copy_bidirectional(&mut connection, &mut tunnel).await;
    Ok(())
}
