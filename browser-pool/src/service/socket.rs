//! One client's WebSocket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::ws::{CloseFrame, Message, Utf8Bytes, WebSocket, close_code};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Dispatcher;
use super::session::SandboxSession;
use crate::router::{AgentId, CdpError, Command, Raw, Target, is_for_viewers, raw};
use crate::settings::mib;

/// How long a client gets to read why it is being disconnected.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const ERROR_TIMEOUT: Duration = Duration::from_secs(1);
const FRAME_HEAD_BYTES: usize = 6;
const VIEWER_INTERVAL: Duration = Duration::from_millis(10);
const MAX_VIEWER_SESSIONS: usize = 64;
/// Our own method. The agents' tool waits for as long as its caller stays connected.
const TAKE_OVER: &str = "Sandboxd.takeOver";
const OVERFLOW: &str = "the client read too slowly (browser.max_queued_mib)";

/// The queue of messages for one client.
pub struct Outbox {
    pub agent: AgentId,
    sender: UnboundedSender<Message>,
    backlog: Arc<Backlog>,
    _open: DropGuard,
}

/// A client as the router knows it. Dropping this disconnects it.
pub struct Registration {
    dispatcher: Arc<Dispatcher>,
    pub id: String,
}

/// The other end of an [`Outbox`].
pub struct Queue {
    messages: UnboundedReceiver<Message>,
    backlog: Arc<Backlog>,
    sender: UnboundedSender<Message>,
    closed: CancellationToken,
}

impl Registration {
    /// With a `page`, commands that name no session go to that page.
    pub async fn new(session: &SandboxSession, page: Option<Target>) -> Result<(Self, Queue)> {
        let dispatcher = &session.dispatcher;
        let this = Self { id: dispatcher.browser_session().await?, dispatcher: dispatcher.clone() };
        let info: Raw =
            dispatcher.get(&this.id, "Target.getTargetInfo", json!({}), "targetInfo").await?;
        let browser = Target::parse(&info).context("the browser did not describe itself")?;
        let page = match page {
            Some(page) => Some((dispatcher.attach_to(&this.id, &page.id).await?, page)),
            None => None,
        };
        let ((sender, messages), backlog, closed) =
            (mpsc::unbounded_channel(), Arc::<Backlog>::default(), CancellationToken::new());
        let outbox = Outbox {
            agent: session.agent,
            sender: sender.clone(),
            backlog: backlog.clone(),
            _open: closed.clone().drop_guard(),
        };
        dispatcher.add_client(&this.id, outbox, |router| {
            router.connect(session.agent, &this.id, browser, page)
        });
        Ok((this, Queue { messages, backlog, sender, closed }))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.dispatcher.remove_client(&self.id);
    }
}

impl Queue {
    /// Returns `None` once the router has hung up.
    pub async fn next(&mut self) -> Option<Utf8Bytes> {
        let Message::Text(text) = self.messages.recv().await? else { return None };
        self.backlog.bytes.fetch_sub(text.len(), Relaxed);
        Some(text)
    }
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    is_dropped: AtomicBool,
}

impl Outbox {
    pub fn push(&self, text: String) {
        self.backlog.bytes.fetch_add(text.len(), Relaxed);
        let _ = self.sender.send(Message::text(text));
    }

    pub fn bytes(&self) -> usize {
        self.backlog.bytes.load(Relaxed)
    }

    pub fn close(self, why: &str) {
        let _ = self.sender.send(close_frame(close_code::AWAY, why));
    }

    pub fn overflow(self) {
        self.backlog.is_dropped.store(true, Relaxed);
        let _ = self.sender.send(close_frame(close_code::POLICY, OVERFLOW));
    }
}

/// Counts the bytes that one connection has read of an unfinished message.
pub struct Inbox {
    session: Arc<SandboxSession>,
    bytes: AtomicUsize,
    overflowed: CancellationToken,
}

impl Inbox {
    pub fn new(session: Arc<SandboxSession>) -> Self {
        Self { session, bytes: 0.into(), overflowed: CancellationToken::new() }
    }

    pub fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
        if self.session.unfinished.fetch_add(bytes, Relaxed)
            > mib(self.session.dispatcher.settings.max_queued_mib)
        {
            self.overflowed.cancel();
        }
    }

    fn remove(&self, most: usize) {
        let bytes = self.bytes.load(Relaxed).min(most);
        self.bytes.fetch_sub(bytes, Relaxed);
        self.session.unfinished.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.remove(usize::MAX);
    }
}

fn close_frame(code: u16, why: &str) -> Message {
    // A close frame has room for 123 bytes of reason.
    Message::Close(Some(CloseFrame { code, reason: why[..why.floor_char_boundary(123)].into() }))
}

/// Serves one client's WebSocket.
pub async fn run(
    inbox: &Inbox,
    socket: WebSocket,
    page: Option<Target>,
    is_viewer: bool,
) -> Result<()> {
    let (client, Queue { messages, backlog, sender, closed }) =
        Registration::new(&inbox.session, page).await?;
    let (sink, mut stream) = socket.split();
    let listen = async {
        let listening = listen(inbox, &client.id, is_viewer, &mut stream);
        if let Some(Err(close_frame)) = closed.run_until_cancelled(listening).await {
            client.dispatcher.route(|router| router.disconnect(&client.id));
            let _ = sender.send(close_frame);
            // The rest of the stream can't be read, so just give the client time to receive the
            // close frame.
            return sleep(ERROR_TIMEOUT).await;
        }
        // Wait until the closing handshake is complete, whichever side began it.
        let _ = timeout(CLOSE_TIMEOUT, stream.count()).await;
    };
    tokio::select! {
        () = listen => {}
        Err(_) = write_messages(sink, messages, &backlog) => {}
    }
    Ok(())
}

/// Handles one command at a time, so that commands after an upload wait for its files. The error is
/// the close frame to send.
async fn listen(
    inbox: &Inbox,
    client: &str,
    is_viewer: bool,
    stream: &mut SplitStream<WebSocket>,
) -> Result<(), Message> {
    let (session, dispatcher) = (&inbox.session, &inbox.session.dispatcher);
    let mut taken_over = None;
    let flooded = || {
        close_frame(
            close_code::POLICY,
            "the sandbox's clients send too much at once (browser.max_queued_mib)",
        )
    };
    while let Some(message) =
        inbox.overflowed.run_until_cancelled(stream.next()).await.ok_or_else(flooded)?
    {
        let text = match message {
            Ok(Message::Text(text)) => text,
            // These may arrive between the fragments of a message, so only their own bytes are
            // subtracted.
            Ok(Message::Ping(data) | Message::Pong(data)) => {
                inbox.remove(data.len() + FRAME_HEAD_BYTES);
                continue;
            }
            Ok(Message::Close(_)) => break,
            Ok(Message::Binary(_)) => {
                return Err(close_frame(close_code::UNSUPPORTED, "CDP's messages are text"));
            }
            Err(error) => {
                let most = dispatcher.settings.max_message_mib;
                let why = format!(
                    "a message is broken or over {most} MiB (browser.max_message_mib): {error}"
                );
                return Err(close_frame(close_code::POLICY, &why));
            }
        };
        if is_viewer {
            sleep(VIEWER_INTERVAL).await;
            if dispatcher.route(|router| router.count_sessions(client)) > MAX_VIEWER_SESSIONS {
                return Err(close_frame(
                    close_code::POLICY,
                    "a viewer has attached to too many tabs",
                ));
            }
        }
        match Command::parse(&text) {
            Err(answer) => dispatcher.answer_client(client, answer),
            Ok(Command { address, method, .. }) if is_viewer && !is_for_viewers(&method) => {
                let refusal = CdpError::no_method(&method, "this URL is only for watching");
                dispatcher.answer_client(client, address.cdp_error(&refusal));
            }
            Ok(Command { address, method, .. }) if method == TAKE_OVER => {
                if taken_over.is_none() {
                    taken_over = Some(session.tool.clone().lock_owned().await);
                }
                dispatcher.answer_client(client, address.result(&raw(json!({}))));
            }
            Ok(mut command) => match session.localize(&mut command).await {
                Ok(proxy) => {
                    dispatcher.route(|router| router.handle_client_command(client, command, &proxy))
                }
                Err(cdp_error) => {
                    dispatcher.answer_client(client, command.address.cdp_error(&cdp_error))
                }
            },
        }
        inbox.remove(usize::MAX);
    }
    Ok(())
}

async fn write_messages(
    mut sink: SplitSink<WebSocket, Message>,
    mut queue: UnboundedReceiver<Message>,
    backlog: &Backlog,
) -> Result<(), axum::Error> {
    while let Some(message) = queue.recv().await {
        let bytes = if let Message::Text(text) = &message { text.len() } else { 0 };
        if bytes == 0 || !backlog.is_dropped.load(Relaxed) {
            sink.feed(message).await?;
        }
        if queue.is_empty() {
            sink.flush().await?;
        }
        backlog.bytes.fetch_sub(bytes, Relaxed);
    }
    Ok(())
}
