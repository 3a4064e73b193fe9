//! The messages of the `process.Process` service, in protobuf's JSON form.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use rustix::process::{Signal, WaitStatus};
use rustix::termios::Winsize;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::connect::{Empty, frame};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

impl Config {
    /// For people to read.
    pub fn line(&self) -> String {
        format!("{} {}", self.cmd, self.args.join(" "))
    }
}

#[derive(Debug, Deserialize)]
pub struct StartRequest {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    pub stdin: Option<bool>,
    /// Ours, for a build's steps: what the command leaves running is killed when it exits.
    #[serde(default)]
    pub sweep: bool,
    /// Ours, for a template's start command: the list of commands leaves out its variables.
    #[serde(default, rename = "hideEnvs")]
    pub hides_envs: bool,
}

#[derive(Debug, Deserialize)]
pub struct Pty {
    #[serde(default)]
    pub size: Size,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    cols: u16,
    rows: u16,
}

impl From<Size> for Winsize {
    fn from(size: Size) -> Self {
        Self { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// A request that names a process, with whatever else it carries.
#[derive(Debug, Deserialize)]
pub struct For<T = Empty> {
    pub process: Selector,
    #[serde(flatten)]
    pub rest: T,
}

#[derive(Debug, Deserialize)]
pub struct Update {
    pub pty: Option<Pty>,
}

#[derive(Debug, Deserialize)]
pub struct SendInput {
    pub input: Input,
    /// Ours: an input that is sent again with the same number is written only once.
    pub id: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Connect {
    /// Ours: the output that is kept from this offset on is sent first.
    pub offset: Option<u64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Payload),
    Pty(Payload),
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start(For),
    Data(SendInput),
    Keepalive(Empty),
}

#[derive(Debug, Deserialize)]
pub struct SendSignal {
    pub signal: SignalName,
}

#[derive(Debug, Deserialize)]
pub enum SignalName {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

impl From<SignalName> for Signal {
    fn from(name: SignalName) -> Self {
        match name {
            SignalName::Term => Self::TERM,
            SignalName::Kill => Self::KILL,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub pid: u32,
    pub config: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminal: Option<bool>,
}

#[derive(Debug, Deserialize)]
pub struct List {
    /// Ours: each entry also says whether it has a terminal. E2B's clients refuse unknown fields.
    #[serde(default)]
    pub details: bool,
}

#[derive(Debug, Serialize)]
pub struct Reply {
    pub event: Event,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start {
        pid: u32,
        /// Where the output that follows begins, if the client asked for an offset.
        #[serde(skip_serializing_if = "Option::is_none")]
        offset: Option<u64>,
    },
    Data(Output),
    End(End),
    Keepalive {},
}

impl Event {
    pub fn frame(self) -> Bytes {
        frame::message(&Reply { event: self })
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Payload),
    Stderr(Payload),
    Pty(Payload),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
    Pty,
}

impl Stream {
    pub fn frame(self, bytes: &[u8]) -> Bytes {
        let wrap = match self {
            Self::Stdout => Output::Stdout,
            Self::Stderr => Output::Stderr,
            Self::Pty => Output::Pty,
        };
        Event::Data(wrap(Payload(bytes.to_vec()))).frame()
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    pub exit_code: i32,
    exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl End {
    /// `why` says what killed the command, if we know.
    pub fn new(status: WaitStatus, why: Option<&str>) -> Self {
        let exit_code = status.exit_status().unwrap_or(-1);
        // E2B's wording for the two signals that its API can send.
        let text = match status.terminating_signal() {
            None => format!("exit status {exit_code}"),
            Some(libc::SIGKILL) => "signal: killed".to_owned(),
            Some(libc::SIGTERM) => "signal: terminated".to_owned(),
            Some(number) => format!("signal: {number}"),
        };
        let error = match why {
            Some(why) => Some(format!("{text} ({why})")),
            None => (exit_code != 0).then(|| text.clone()),
        };
        Self { exit_code, exited: status.exited(), status: text, error }
    }
}

/// Bytes, in base64 on the wire.
#[derive(Debug)]
pub struct Payload(pub Vec<u8>);

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        BASE64_STANDARD.decode(text).map(Self).map_err(serde::de::Error::custom)
    }
}
