//! Counts the memory that requests' and replies' bodies hold on their way through the daemon.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, SizeHint};

use super::connections::Charge;
use super::frames::{FrameReader, UnreadFrames};
use super::ticket::Ticket;

/// What the buffers between us and a sandbox hold when they are full.
const BACKLOG_BYTES: usize = 1 << 20;
/// A piece's place in the server's queue.
const PIECE_BYTES: usize = 256;

type Polled = Poll<Option<Result<Frame<Bytes>, axum::Error>>>;

pub fn meter_request(body: Body, ticket: &Ticket, frames: Option<&UnreadFrames>) -> Body {
    if body.is_end_stream() {
        return body;
    }
    let (frames, passed) = (frames.map(UnreadFrames::reader), ticket.connection().charge(0));
    Body::new(RequestBody { body, frames, passed, _ticket: ticket.clone() })
}

pub fn meter_reply(body: Body, ticket: Ticket) -> Body {
    Body::new(ReplyBody { body, backlog: ticket.connection().charge(0), ticket })
}

fn left_of(body: &Body) -> usize {
    body.size_hint().upper().and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)
}

struct RequestBody {
    body: Body,
    /// Only HTTP/2 has them.
    frames: Option<FrameReader>,
    /// What it has passed on may still wait for a sandbox to read it.
    passed: Charge,
    _ticket: Ticket,
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(piece) = frame.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()) {
            let passed = (self.passed.bytes() + piece.len()).min(BACKLOG_BYTES);
            self.passed.set(passed);
            self.frames.iter().filter(|_| !piece.is_empty()).for_each(FrameReader::note_read);
        }
        frame.into()
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

struct ReplyBody {
    body: Body,
    /// Until the server comes back for the next piece, the buffers before this point may fill.
    backlog: Charge,
    ticket: Ticket,
}

/// A piece of a reply, which the server drops when the kernel has taken it.
struct Piece {
    bytes: Bytes,
    _charge: Charge,
    _ticket: Ticket,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for ReplyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        let backlog = if polled.is_ready() { left_of(&self.body).min(BACKLOG_BYTES) } else { 0 };
        self.backlog.set(backlog);
        polled.map_ok(|frame| {
            frame.map_data(|bytes| {
                let _charge = self.ticket.connection().charge(bytes.len() + PIECE_BYTES);
                Bytes::from_owner(Piece { bytes, _charge, _ticket: self.ticket.clone() })
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
