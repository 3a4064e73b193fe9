//! Runs Buildah in its guest, and reads what it has built.

use std::path::Path;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use guest_protocol::{BUILDAH_FOLDER, Copy};
use http_body_util::BodyExt;
use sandboxd_machine::{OnLine, Script, Session, printable};
use sandboxd_oci::{Chunks, Digest, Layer};
use serde::Deserialize;

use super::{Built, Dockerfile, ImageStore};
use crate::archive::Archive;
use crate::images::LayerSource;
use crate::operator;
use crate::scope::{as_root, assignments};
use crate::vm::BuildVm;

const SCRIPT: &str = include_str!("buildah.sh");
const RUNTIME: &str = include_str!("runtime.sh");
/// It lies in the guest's memory, so secrets never reach its disk.
const GIVEN: &str = "/dev/shm/buildah";
/// A config has the text of every step.
const MAX_FILE_BYTES: usize = 16 << 20;
/// How much of each end of an error is kept.
const ERROR_END_BYTES: usize = 800;

#[derive(Debug)]
pub struct Buildah<'a>(pub &'a BuildVm);

/// Reads the layers that [`Buildah::export`] has written.
#[derive(Debug)]
pub struct Exported {
    session: Session,
    /// Each layer's diff id, with the digest that names its file.
    files: Vec<(Digest, Digest)>,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
}

impl Buildah<'_> {
    /// Builds `text` in place of the file's own, and returns Buildah's error if that fails.
    /// `context` is a tar of the files that it may read.
    pub async fn build(
        &self,
        file: &Dockerfile,
        text: &str,
        images: &ImageStore,
        context: Option<&Path>,
        on_line: OnLine<'_>,
    ) -> Result<Option<String>> {
        let (vm, mut given, mut flags) = (self.0, Archive::new(), Vec::new());
        given.add_file("Dockerfile", text.as_bytes())?;
        given.add_file("env.json", &serde_json::to_vec(&assignments(&vm.env))?)?;
        given.add_file("runtime", RUNTIME.as_bytes())?;
        images.write(&mut given, "images")?;
        for (index, (id, secret)) in file.secrets.iter().enumerate() {
            given.add_file(&format!("secret{index}"), secret)?;
            flags.push(format!("--secret=id={id},src={GIVEN}/secret{index}"));
        }
        flags.extend(assignments(&file.build_args).iter().map(|it| format!("--build-arg={it}")));
        flags.extend(images.named_contexts().iter().map(|it| format!("--build-context={it}")));
        flags.extend(file.target.iter().map(|stage| format!("--target={stage}")));
        if vm.has_operators_files {
            flags.push(format!("--volume={0}:{0}:ro", operator::FOLDER));
        }

        vm.copy(&Copy::all_to(GIVEN), given.finish()?).await?;
        if let Some(tar) = context {
            let tar = tokio::fs::File::open(tar).await?;
            vm.copy(&Copy::all_to(&format!("{BUILDAH_FOLDER}/context")), tar).await?;
        }
        self.run("build", &flags, on_line).await.context("running Buildah")?;
        let said = self.read("error").await?;
        Ok(Some(error_in(&String::from_utf8_lossy(&said))).filter(|error| !error.is_empty()))
    }

    pub async fn built(&self) -> Result<Built> {
        Built::parse(&self.read("config.json").await?)
    }

    /// Packs the built image's layers, apart from the `known` ones.
    pub async fn export(
        &self,
        built: &Built,
        known: Vec<Digest>,
        on_line: OnLine<'_>,
    ) -> Result<Exported> {
        let known: Vec<_> = known.iter().map(|digest| digest.hex().to_owned()).collect();
        self.run("export_layers", &known, on_line).await?;
        let Manifest { layers } = serde_json::from_slice(&self.read("manifest.json").await?)?;
        let files = built.diff_ids().iter().cloned().zip(layers.into_iter().map(|it| it.digest));
        Ok(Exported { session: self.0.session(&as_root()).await?, files: files.collect() })
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.0.session(&as_root()).await?.read(&format!("{GIVEN}/{name}"), MAX_FILE_BYTES).await
    }

    async fn run(&self, action: &str, arguments: &[String], on_line: OnLine<'_>) -> Result<()> {
        let mut words = vec!["/bin/bash", "-c", SCRIPT, "buildah.sh", action, GIVEN];
        words.extend(arguments.iter().map(String::as_str));
        let (last, shell) = words.split_last().expect("it has several");
        self.0.run(&as_root(), Script { shell, ..Script::bash(last) }, on_line).await
    }
}

/// It quotes a step, which may be long, and has the cause at its end. For an unknown instruction, it
/// goes on with a dump of Buildah's own.
fn error_in(said: &str) -> String {
    let error = said.trim_start_matches("Error: ").split(" &imagebuilder.Step").next();
    let error = error.unwrap_or_default().trim();
    let (start, rest) = error.split_at(error.floor_char_boundary(ERROR_END_BYTES));
    let end = &rest[rest.floor_char_boundary(rest.len().saturating_sub(ERROR_END_BYTES))..];
    let gap = if end.len() < rest.len() { "…" } else { "" };
    printable(format!("{start}{gap}{end}").replace('\n', " ").as_bytes())
}

impl LayerSource for Exported {
    fn read<'a>(&'a self, layer: &'a Layer) -> BoxFuture<'a, Result<Chunks>> {
        let read = async move {
            let file = self.files.iter().find(|(diff_id, _)| *diff_id == layer.diff_id);
            let name = file.context("the image's manifest lacks it")?.1.hex();
            let body =
                self.session.download(&format!("{BUILDAH_FOLDER}/out/blobs/sha256/{name}")).await?;
            Ok(body.into_data_stream().err_into().boxed())
        };
        read.boxed()
    }
}
