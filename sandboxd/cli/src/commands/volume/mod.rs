//! `sandboxd volume`.

mod cp;

use anyhow::{Result, ensure};
use sandboxd_api::{VolumeEntry, VolumeEntryType};
use sandboxd_client::Client;

use super::single_thread;
use super::transfer::remote;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::{Teams, gather};

#[derive(Debug, clap::Args)]
pub struct Volume<L: LocalDaemon> {
    #[command(flatten)]
    teams: Teams<L>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Create an empty volume, which `run -v NAME:/PATH` mounts
    Create {
        name: String,
        /// Describe it in JSON
        #[arg(long)]
        json: bool,
    },
    /// List the volumes, or the files in a folder of one
    Ls {
        #[arg(value_name = "VOLUME[:PATH]")]
        place: Option<String>,
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Copy a file or a folder into a volume, or out of one
    Cp(cp::Cp),
    /// Delete volumes, or files and folders in them
    Rm {
        #[arg(required = true, value_name = "VOLUME[:PATH]")]
        places: Vec<String>,
    },
    /// Make a volume read-only for good, so that sandboxes share one copy of it in memory
    Freeze { name: String },
}

impl<L: LocalDaemon> Volume<L> {
    pub fn run(self) -> Result<()> {
        single_thread()?.block_on(async {
            let client = self.teams.one()?;
            match self.verb {
                Verb::Create { name, json } => {
                    let volume = client.create_volume(&name).await?;
                    if json { print::json(&volume) } else { print::line(&volume.name) }
                }
                Verb::Ls { place: None, json } => list_volumes(&self.teams, json).await,
                Verb::Ls { place: Some(place), json } => list_files(&client, &place, json).await,
                Verb::Cp(cp) => cp.run(&client).await,
                Verb::Rm { places } => remove(&client, &places).await,
                Verb::Freeze { name } => print::line(&client.freeze_volume(&name).await?.name),
            }
        })
    }
}

async fn list_volumes(teams: &Teams<impl LocalDaemon>, json: bool) -> Result<()> {
    let found = gather(&teams.all().await?, async |it| it.volumes().await).await?;
    if json {
        return print::json(&found);
    }
    let row = |it: &sandboxd_api::Volume| {
        let state = if it.frozen { "frozen" } else { "writable" };
        let (size, created) = (print::size(it.used_bytes), print::relative(it.created_at));
        [it.name.clone(), state.into(), size, created, it.volume_id.clone()]
    };
    let rows = found.iter().map(|it| (it.team.as_deref(), row(&it.item)));
    print::table_of_teams(["NAME", "STATE", "SIZE", "CREATED", "ID"], rows)
}

async fn list_files(client: &Client, place: &str, json: bool) -> Result<()> {
    let (name, path) = remote(place).unwrap_or((place, "/"));
    let entries = client.volume_files(name).await?.list(path).await?;
    if json {
        return print::json(&entries);
    }
    let row = |it: VolumeEntry| {
        let name = match (it.kind, it.target) {
            (VolumeEntryType::Directory, _) => format!("{}/", it.name),
            (_, Some(target)) => format!("{} -> {target}", it.name),
            _ => it.name,
        };
        [name, it.size.to_string(), format!("{:04o}", it.mode), print::relative(it.mtime)]
    };
    print::table(["NAME", "BYTES", "MODE", "MODIFIED"], entries.into_iter().map(row))
}

async fn remove(client: &Client, places: &[String]) -> Result<()> {
    for place in places {
        match remote(place) {
            Some((name, path)) => {
                ensure!(!place.ends_with(':'), "'{place}' names no path; '{name}' is the volume");
                client.volume_files(name).await?.remove(path).await?;
            }
            None => client.delete_volume(place).await?,
        }
    }
    Ok(())
}
