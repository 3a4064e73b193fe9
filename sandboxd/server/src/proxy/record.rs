//! Records the commands and the file transfers that pass through the proxy.
//!
//! What was asked comes from the client's request, so no guest can hide or change it. A command's
//! pid and its exit code come from the guest's reply. Variables, input and output are left out.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use guest_protocol::{ENVD_PORT, INTERPRETER_PORT, SignedUrl, frame};
use http_body_util::BodyExt;
use hyper::body::Frame;
use parking_lot::Mutex;
use sandboxd_events::{Recorder, asker, kind};
use sandboxd_store::Event;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Reached;
use super::step::Step;
use super::streams::Position;
use crate::app::App;

/// Of a longer request, only the length is recorded.
const MAX_JSON_BYTES: usize = 256 << 10;
const MAX_TEXT_BYTES: usize = 8 << 10;
const MAX_PATH_BYTES: usize = 1 << 10;
const MAX_PATHS: usize = 50;

#[derive(Clone)]
pub struct Call(Arc<Mutex<State>>);

struct State {
    events: Arc<Recorder>,
    /// It has the call's type and time, and what its head says.
    event: Event,
    is_recorded: bool,
    /// The request's body or, for an upload, the reply's.
    json: Vec<u8>,
    /// Of the file, or else of the request.
    bytes: usize,
    status: Option<StatusCode>,
    /// Of a reply that has a length.
    reply_left: Option<usize>,
    position: Position,
    pid: Option<u32>,
    has_exited: bool,
    /// Until it has ended.
    step: Option<Step>,
}

/// The fields of all the requests that are recorded.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    process: Process,
    /// What a history calls a command that a client has wrapped in a script of its own.
    description: Option<String>,
    pty: Option<serde::de::IgnoredAny>,
    code: String,
    language: Option<String>,
    #[serde(alias = "source")]
    path: String,
    destination: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    cmd: String,
    args: Vec<String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Reply {
    event: ProcessEvent,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum ProcessEvent {
    Start {
        pid: u32,
    },
    End {
        #[serde(default)]
        exit_code: i32,
    },
}

#[derive(Deserialize)]
struct Written {
    path: String,
}

impl Call {
    /// None for a call that isn't recorded. A step of a history first waits for the last one's
    /// checkpoint.
    pub async fn begin(app: &App, reached: &Reached, port: u16, parts: &Parts) -> Option<Self> {
        let kind = match (port, parts.method == Method::POST, parts.uri.path()) {
            (ENVD_PORT, true, "/process.Process/Start") => kind::COMMAND_STARTED,
            (ENVD_PORT, true, "/filesystem.Filesystem/Move") => kind::FILE_MOVED,
            (ENVD_PORT, true, "/filesystem.Filesystem/Remove") => kind::FILE_REMOVED,
            (ENVD_PORT, true, "/filesystem.Filesystem/MakeDir") => kind::FOLDER_MADE,
            (ENVD_PORT, true, "/files" | "/files/compose") => kind::FILE_WRITTEN,
            (ENVD_PORT, false, "/files") if parts.method == Method::GET => kind::FILE_READ,
            (INTERPRETER_PORT, true, "/execute") => kind::CODE,
            _ => return None,
        };
        let (record, step) = (reached.sandbox.record(), Step::of(reached, kind, parts));
        if step.is_some() {
            reached.sandbox.ready_for_step().await;
        }
        let url = Query::<SignedUrl>::try_from_uri(&parts.uri).ok().map(|Query(url)| url);
        let (path, user) = url.map_or((None, None), |url| (url.path, url.username));
        let user = user.or_else(|| user_in(parts)).map(|it| clip(&it, MAX_PATH_BYTES));
        let data = json!({"user": user, "paths": path.map(|it| [clip(&it, MAX_PATH_BYTES)])});
        let state = State {
            events: app.events.clone(),
            event: Event::new(&record.team, &record.id, kind, data).by(asker()),
            is_recorded: false,
            json: Vec::new(),
            bytes: 0,
            status: None,
            reply_left: None,
            position: Position::default(),
            pid: None,
            has_exited: false,
            step,
        };
        Some(Self(Arc::new(state.into())))
    }

    pub fn watch_request(&self, body: Body) -> Body {
        self.clone().watch(body, |state, bytes| match &*state.event.kind {
            kind::FILE_READ => {}
            kind::FILE_WRITTEN => state.bytes += bytes.len(),
            _ => {
                state.bytes += bytes.len();
                state.keep(bytes);
            }
        })
    }

    pub fn watch_reply(self, response: Response) -> Response {
        let mut state = self.0.lock();
        state.status = Some(response.status());
        let length = response.headers().get(header::CONTENT_LENGTH);
        state.reply_left = length.and_then(|it| it.to_str().ok()?.parse().ok());
        // A file may have been written in part.
        if response.status().is_client_error() && state.event.kind != kind::FILE_WRITTEN {
            state.step = None;
        }
        let on_data: fn(&mut State, &Bytes) = match &*state.event.kind {
            kind::COMMAND_STARTED => State::follow_command,
            kind::FILE_WRITTEN => State::follow_upload,
            kind::CODE => {
                state.record();
                |_, _| {}
            }
            kind::FILE_READ if response.status().is_success() => {
                |state, it| state.bytes += it.len()
            }
            _ => {
                state.end(None);
                return response;
            }
        };
        drop(state);
        response.map(|body| self.watch(body, on_data))
    }

    fn watch(self, body: Body, on_data: fn(&mut State, &Bytes)) -> Body {
        Body::new(body.map_frame(move |frame: Frame<Bytes>| {
            frame.data_ref().inspect(|bytes| on_data(&mut self.0.lock(), bytes));
            frame
        }))
    }
}

impl State {
    fn keep(&mut self, bytes: &Bytes) {
        self.json.extend(&bytes[..bytes.len().min(MAX_JSON_BYTES - self.json.len())]);
    }

    /// A reply with a length may reach the client before it is dropped.
    fn follow_upload(&mut self, bytes: &Bytes) {
        self.keep(bytes);
        self.reply_left = self.reply_left.map(|left| left.saturating_sub(bytes.len()));
        if self.reply_left == Some(0) {
            self.end(None);
        }
    }

    fn end(&mut self, exit_code: Option<i32>) {
        self.record();
        self.step.take().into_iter().for_each(|step| step.end(exit_code));
    }

    fn follow_command(&mut self, bytes: &Bytes) {
        let mut position = std::mem::take(&mut self.position);
        position.advance(bytes, |json| {
            let event = serde_json::from_slice(json).ok().map(|Reply { event }| event);
            if let (Some(ProcessEvent::Start { pid }), false) = (&event, self.is_recorded) {
                self.pid = Some(*pid);
            }
            self.record();
            if let (Some(ProcessEvent::End { exit_code }), false) = (event, self.has_exited) {
                self.has_exited = true;
                self.end(Some(exit_code));
                let Event { team, sandbox_id, at, .. } = &self.event;
                let millis = sandboxd_store::now().as_millisecond() - at.as_millisecond();
                let data = json!({"pid": self.pid, "exit_code": exit_code, "duration_ms": millis});
                self.events.add(Event::new(team, sandbox_id, kind::COMMAND_EXITED, data));
            }
        });
        self.position = position;
    }

    /// Only the first call does anything.
    fn record(&mut self) {
        if std::mem::replace(&mut self.is_recorded, true) {
            return;
        }
        let (json, mut event) = (std::mem::take(&mut self.json), self.event.clone());
        let skipped = if event.kind == kind::COMMAND_STARTED { frame::HEADER_BYTES } else { 0 };
        let parsed = serde_json::from_slice::<Asked>(json.get(skipped..).unwrap_or_default());
        let unread = parsed.is_err().then(|| format!("(a request of {} bytes)", self.bytes));
        let (asked, data) = (parsed.unwrap_or_default(), &mut event.details.data);
        let path = |path: &String| clip(path, MAX_PATH_BYTES);
        match &*event.kind {
            kind::COMMAND_STARTED => {
                data["command"] = unread.unwrap_or_else(|| asked.process.line()).into();
                (data["pid"], data["cwd"]) =
                    (json!(self.pid), json!(asked.process.cwd.as_ref().map(path)));
                data["terminal"] = json!(asked.pty.map(|_| true));
            }
            kind::CODE => {
                data["code"] = unread.unwrap_or_else(|| clip(&asked.code, MAX_TEXT_BYTES)).into();
                data["language"] = json!(asked.language.as_ref().map(path));
            }
            kind::FILE_READ => data["bytes"] = self.bytes.into(),
            kind::FILE_WRITTEN => {
                data["bytes"] = self.bytes.into();
                // A form has its paths among the files.
                if let (Value::Null, Ok(written)) =
                    (&data["paths"], serde_json::from_slice::<Vec<Written>>(&json))
                {
                    data["paths"] =
                        written.iter().take(MAX_PATHS).map(|it| path(&it.path)).collect();
                    data["count"] = written.len().into();
                }
            }
            _ => {
                data["paths"] = json!([unread.unwrap_or_else(|| path(&asked.path))]);
                data["destination"] = json!(asked.destination.as_ref().map(path));
            }
        }
        data["status"] = json!(self.status.filter(|it| !it.is_success()).map(|it| it.as_u16()));
        data.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        self.step.iter_mut().for_each(|step| step.describe(asked.description.as_deref(), data));
        self.events.add(event);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.end(None);
    }
}

impl Process {
    /// As its user wrote it, without the shell that the SDKs put around it.
    fn line(&self) -> String {
        let words: Vec<_> = [&self.cmd].into_iter().chain(&self.args).map(String::as_str).collect();
        match words[..] {
            ["/bin/bash", "-l", "-c", text] | ["/bin/bash", "-lc", text] => {
                clip(text, MAX_TEXT_BYTES)
            }
            ["/bin/sh", "-c", r#"exec "$@""#, "sh", ref words @ ..] | ref words => clip(
                &shlex::Quoter::new()
                    .allow_nul(true)
                    .join(words.iter().copied())
                    .unwrap_or_default(),
                MAX_TEXT_BYTES,
            ),
        }
    }
}

fn user_in(parts: &Parts) -> Option<String> {
    let encoded = parts.headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let login = BASE64_STANDARD.decode(encoded).ok()?;
    String::from_utf8_lossy(&login).split(':').next().map(Into::into)
}

pub fn clip(text: &str, bytes: usize) -> String {
    match text.len() > bytes {
        true => format!("{}… ({} bytes)", &text[..text.floor_char_boundary(bytes)], text.len()),
        false => text.into(),
    }
}
