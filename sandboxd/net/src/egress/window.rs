//! Limits how far the kernel's buffers for a sandbox's outbound connections grow.
//!
//! The kernel enlarges a fast connection's buffers to many megabytes, which a distant server needs,
//! and they fill up if the guest or the server then stops reading. So a sandbox's connections
//! share an allowance, and once that is used up, any other keeps a small buffer.

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

/// What all of a sandbox's buffers together may grow by.
pub const SHARED_BYTES: usize = 64 << 20;
/// What each buffer may have in any case.
const OWN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Direction {
    Receive,
    Send,
}

/// One of the two buffers of a connection to a server.
pub struct Window<'a> {
    direction: Direction,
    shared: &'a Semaphore,
    taken: Option<SemaphorePermit<'a>>,
    unchecked_bytes: usize,
    is_fixed: bool,
}

impl<'a> Window<'a> {
    pub fn new(direction: Direction, shared: &'a Semaphore) -> Self {
        Self { direction, shared, taken: None, unchecked_bytes: 0, is_fixed: false }
    }

    /// A buffer grows only as data passes through it.
    pub fn passed(&mut self, server: &TcpStream, bytes: usize) -> std::io::Result<()> {
        self.unchecked_bytes += bytes;
        if self.is_fixed || self.unchecked_bytes < OWN_BYTES / 2 {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        let socket = SockRef::from(server);
        let size = match self.direction {
            Direction::Receive => socket.recv_buffer_size(),
            Direction::Send => socket.send_buffer_size(),
        }?;
        let allowed = OWN_BYTES + self.taken.as_ref().map_or(0, SemaphorePermit::num_permits);
        let growth = u32::try_from(size.saturating_sub(allowed)).unwrap_or(u32::MAX);
        match (self.shared.try_acquire_many(growth), &mut self.taken) {
            (Ok(more), Some(taken)) => taken.merge(more),
            (Ok(first), None) => self.taken = Some(first),
            (Err(_), _) => {
                self.is_fixed = true;
                // Setting a size ends the kernel's tuning, and the kernel doubles it.
                match self.direction {
                    Direction::Receive => socket.set_recv_buffer_size(allowed / 2),
                    Direction::Send => socket.set_send_buffer_size(allowed / 2),
                }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_buffer_that_outgrows_the_allowance_is_cut_back() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shared = Semaphore::new(200 << 10);
        let mut streams = Vec::new();
        for _ in 0..2 {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            SockRef::from(&stream).set_recv_buffer_size(200 << 10).unwrap();
            streams.push(stream);
        }
        let mut windows = [(); 2].map(|()| Window::new(Direction::Receive, &shared));
        for (window, stream) in windows.iter_mut().zip(&streams) {
            window.passed(stream, OWN_BYTES).unwrap();
        }
        let sizes = streams.iter().map(|it| SockRef::from(it).recv_buffer_size().unwrap());
        assert_eq!(sizes.collect::<Vec<_>>(), [400 << 10, OWN_BYTES]);
        drop(windows);
        assert_eq!(shared.available_permits(), 200 << 10);
    }
}
