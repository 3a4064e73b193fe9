//! Our end of a pipe or a terminal.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const CHUNK_BYTES: usize = 32 << 10;

pub struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        crate::reactor::register(fd).map(Self)
    }

    /// The next bytes. There are none once every writer has gone.
    pub async fn read(&self) -> io::Result<Vec<u8>> {
        self.0.async_io(Interest::READABLE, |_| self.read_now()).await
    }

    /// The same, but it fails where `read` would wait.
    pub fn read_now(&self) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match rustix::io::read(&self.0, rustix::buffer::spare_capacity(&mut chunk)) {
            // A terminal reports its end as EIO.
            Ok(_) | Err(Errno::IO) => Ok(chunk),
            Err(error) => Err(error.into()),
        }
    }

    /// Reads until every writer has gone.
    pub async fn discard_all(&self) {
        while self.read().await.is_ok_and(|chunk| !chunk.is_empty()) {
            // A writer that never stops must not keep the agent's one thread.
            tokio::task::yield_now().await;
        }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that has hung up stays "ready" and takes nothing.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    pub fn resize(&self, size: Winsize) -> io::Result<()> {
        Ok(tcsetwinsize(&self.0, size)?)
    }
}
