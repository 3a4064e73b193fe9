//! The handlers of the `process.Process` service.

use std::sync::Arc;

use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::request::{Call, ClientStream, ServerStream, Unary};
use super::response::{Events, StreamError};
use crate::agent::Agent;
use crate::connect::{Empty, frame};
use crate::error::{Code, Error};
use crate::process::wire::{
    Connect, Event, For, List, Listed, Reply, SendInput, SendSignal, StartRequest, StreamInput,
    Update,
};
use crate::process::{Command, Frames, StartOptions};

type Done = Result<Json<Empty>, Error>;
const DONE: Done = Ok(Json(Empty {}));

pub fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/Update", post(update))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/SendSignal", post(send_signal))
}

async fn start(
    ServerStream(call, request): ServerStream<StartRequest>,
) -> Result<Events, StreamError> {
    let agent = call.agent.clone();
    let options = StartOptions {
        identity: call.identity.clone(),
        username: call.username.clone(),
        deadline: call.deadline,
        is_container: agent.vm.is_none(),
        systemd: agent.systemd.as_ref().and_then(|systemd| systemd.pidfd()),
    };
    // This runs in its own task, so that a client that hangs up leaves no command unsupervised.
    let started = tokio::spawn(async move {
        Command::start(&agent.processes, agent.journal.clone(), options, request).await
    });
    let reader = started.await.map_err(|error| Error::new(Code::Internal, error))??;
    Ok(events(call, reader))
}

async fn connect(
    ServerStream(call, request): ServerStream<For<Connect>>,
) -> Result<Events, StreamError> {
    let command = call.agent.processes.live_or_recent(&request.process)?;
    let reader = command.readers.subscribe(command.pid, request.rest.offset);
    Ok(events(call, reader))
}

fn events(call: Call, frames: Frames) -> Events {
    Events::new(call, &Reply { event: Event::Keepalive {} }, frames.map(Ok))
}

async fn list(Unary(call, request): Unary<List>) -> Json<Value> {
    let describe = |command: Arc<Command>| Listed {
        pid: command.pid,
        config: command.config.clone(),
        tag: command.tag.clone(),
        terminal: request.details.then_some(command.has_terminal),
    };
    let processes: Vec<_> = call.agent.processes.all_live().into_iter().map(describe).collect();
    Json(json!({"processes": processes}))
}

async fn update(Unary(call, request): Unary<For<Update>>) -> Done {
    let command = call.agent.processes.live(&request.process)?;
    if let Some(pty) = request.rest.pty {
        command.resize(pty.size.into())?;
    }
    DONE
}

async fn send_input(Unary(call, request): Unary<For<SendInput>>) -> Done {
    call.agent.processes.live(&request.process)?.write(request.rest).await?;
    DONE
}

async fn stream_input(mut stream: ClientStream) -> Result<Events, StreamError> {
    let mut target = None;
    while let Some(message) = stream.next().await? {
        match message {
            StreamInput::Start(start) => {
                target = Some(stream.call.agent.processes.live(&start.process)?);
            }
            StreamInput::Data(data) => {
                let early = || Error::invalid("input came before the event that names its process");
                target.as_ref().ok_or_else(early)?.write(data).await?;
            }
            StreamInput::Keepalive(_) => {}
        }
    }
    Ok(Events::new(stream.call, &Empty {}, stream::iter([Ok(frame::message(&Empty {}))])))
}

async fn close_stdin(Unary(call, request): Unary<For>) -> Done {
    call.agent.processes.live(&request.process)?.close_stdin().await?;
    DONE
}

async fn send_signal(Unary(call, request): Unary<For<SendSignal>>) -> Done {
    call.agent
        .processes
        .with_processes(&request.process)?
        .signal(request.rest.signal.into())
        .await?;
    DONE
}
