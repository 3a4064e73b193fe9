//! Copies the bucket's files to a backup's folder, and back. Each file becomes one there, which has
//! its chunks in their order. A chunk is encrypted as in the bucket, and follows its length.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_store::{Cipher, FileRecord, Store};

use crate::bucket::Bucket;
use crate::chunk::{Blocks, Index, MAX_PIECE_BYTES, Piece};
use crate::settings::S3Settings;

const CHUNKS_AT_ONCE: usize = 8;
const FILES_AT_ONCE: usize = 4;

/// Its methods block the thread.
#[derive(Debug)]
pub struct BucketBackup {
    bucket: Bucket,
    cipher: Cipher,
    dump: Store,
    folder: PathBuf,
}

impl BucketBackup {
    /// `dump` is the backup's database, unlocked. It says which files there are.
    pub fn new(s3: &S3Settings, cluster_id: &str, dump: &Store, folder: &Path) -> Result<Self> {
        let key = dump.bucket_key()?;
        let (bucket, cipher) = (Bucket::new(s3, cluster_id, &key)?, Cipher::new(&key));
        Ok(Self { bucket, cipher, dump: dump.clone(), folder: folder.into() })
    }

    pub async fn download(&self) -> Result<()> {
        self.for_each_file(async |file, chunks| {
            let mut copy = File::create_new(self.folder.join(&file.id))?;
            let get =
                async |digest: &Hash| check(self.bucket.get(&file.folder, digest).await?, digest);
            let mut frames = stream::iter(chunks).map(get).buffered(CHUNKS_AT_ONCE);
            while let Some(frame) = frames.try_next().await? {
                let object = self.cipher.encrypt(frame);
                copy.write_all(
                    &[&u32::try_from(object.len())?.to_le_bytes()[..], &object].concat(),
                )?;
            }
            Ok(())
        })
        .await
    }

    pub async fn upload(&self) -> Result<()> {
        self.for_each_file(async |file, chunks| {
            let mut copy = BufReader::new(File::open(self.folder.join(&file.id))?);
            let read = |digest| {
                let mut length = [0; 4];
                copy.read_exact(&mut length)?;
                let length = u32::from_le_bytes(length) as usize;
                ensure!(length < 2 * MAX_PIECE_BYTES, "it is damaged");
                let mut object = vec![0; length];
                copy.read_exact(&mut object)?;
                Ok((digest, check(self.cipher.decrypt(&object).unwrap_or_default(), digest)?))
            };
            let put = |(digest, frame)| self.bucket.put(&file.folder, digest, frame, true);
            stream::iter(chunks).map(read).try_for_each_concurrent(CHUNKS_AT_ONCE, put).await
        })
        .await
    }

    async fn for_each_file(
        &self,
        copy: impl AsyncFn(&FileRecord, &[Hash]) -> Result<()>,
    ) -> Result<()> {
        let mut after = String::new();
        while let files = self.dump.files_after(&after).await?
            && let Some(last) = files.last()
        {
            after.clone_from(&last.id);
            let copy = async |file: &FileRecord| {
                let index = Index::decode(&file.id, &file.chunks)?;
                let chunks = Vec::from_iter(index.chunks().map(|(_, digest)| digest));
                copy(file, &chunks).await.with_context(|| format!("copying the file {}", file.id))
            };
            stream::iter(&files).map(Ok).try_for_each_concurrent(FILES_AT_ONCE, copy).await?;
        }
        Ok(())
    }
}

fn check(frame: Vec<u8>, digest: &Hash) -> Result<Vec<u8>> {
    let piece = Bucket::unpack(&frame).unwrap_or_default();
    Piece::check(&piece, digest, Blocks::MAX).context("it is damaged").map(|_| frame)
}
