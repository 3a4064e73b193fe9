//! `sandboxd resize`.

use anyhow::Result;
use sandboxd_client::Client;

use crate::flags::mebibytes;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("size").required(true).multiple(true))]
pub struct Resize {
    /// An id, or the start of one
    sandbox: String,
    /// Its number of CPUs
    #[arg(long, group = "size")]
    cpus: Option<u32>,
    /// The size of its memory
    #[arg(short, long, group = "size", value_name = "MIB", value_parser = mebibytes)]
    memory: Option<u32>,
    /// The size of its disk, which can only grow
    #[arg(long, group = "size", value_name = "MIB", value_parser = mebibytes)]
    disk: Option<u32>,
}

impl Resize {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { sandbox, cpus: cpu_count, memory: memory_mb, disk: disk_size_mb } = self;
        let size = sandboxd_api::Resize { cpu_count, memory_mb, disk_size_mb };
        Ok(client.resize(&client.resolve(&sandbox).await?, &size).await?)
    }
}
