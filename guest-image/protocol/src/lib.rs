//! What the daemon and the guest agent agree on.
//!
//! The agent listens on two ports. [`ENVD_PORT`] speaks E2B's protocol, and users reach it
//! through the proxy. [`CONTROL_PORT`] answers the daemon alone:
//!
//! | Call | Body | Reply |
//! |---|---|---|
//! | `GET /ready` | | 204 |
//! | `POST /root` | [`Root`] | 204 |
//! | `POST /identity` | [`Identity`] | 204 |
//! | `POST /settle` | [`Settle`] | 204 |
//! | `POST /wake` | [`Wake`] | 204 |
//! | `GET /next-timer` | | [`NextTimer`] |
//! | `POST /trim` | [`Trim`] | [`Trimmed`] |
//! | `GET /metrics` | | [`Sample`]s, oldest first |
//! | `GET /journal` | | [`JournalEntry`]s, oldest first |
//! | `GET /tunnel/{port}` | | 101, then a byte stream to that port on the guest's loopback |
//! | `GET /mounts` | | Why each of the identity's [`Mount`]s has failed, or null |
//! | `GET /mounts/{index}/requests`, and then `/recalls` | | 101, then that connection to the volume's server |
//! | `POST /copy`, with [`Copy`] as its query | A tar, plain or gzipped | 204 |
//! | `GET /layer` | | A tar of what the disk has over the pmem layers |
//! | `POST /listings` | Paths of folders | Each one's [`compare::FolderEntry`]s |
//! | `POST /contents` | [`compare::ReadContents`] | A [`compare::FileContent`] for each path |
//!
//! An agent lives as long as its guest, so a new daemon meets old agents. Fields may be added
//! with a default, and so may calls that the daemon can do without. Any other change raises
//! [`VERSION`].

pub mod compare;
pub mod container;
pub mod frame;
mod meminfo;
mod shutdown;
mod signature;
mod timers;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

pub use meminfo::Meminfo;
pub use shutdown::Shutdown;
pub use signature::{Access, SignedUrl, secrets_match};
pub use timers::{SAMPLE_INTERVAL, SAMPLE_OFFSET, Timer};

/// The version of the control protocol. Each template records it.
pub const VERSION: u32 = 1;
/// The envd version whose features the agent has. E2B's clients gate on it.
pub const ENVD_VERSION: &str = "0.6.4";

pub const ENVD_PORT: u16 = 49983;
/// The code interpreter's server, which takes envd's token too.
pub const INTERPRETER_PORT: u16 = 49999;
pub const CONTROL_PORT: u16 = 49982;
/// The header that carries envd's token.
pub const TOKEN_HEADER: &str = "x-access-token";

// Each guest is alone in a network namespace, so all of them have the same addresses.
pub const GUEST_IP: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
pub const GATEWAY_IP: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
pub const PREFIX_LEN: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x00, 0x21];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x00, 0x22];
/// What every guest has below `/proc/sys/net`, whether it is a VM or a container.
pub const NET_SYSCTLS: [(&str, &str); 3] = [
    ("ipv4/tcp_keepalive_time", "120"),
    ("ipv4/ip_local_reserved_ports", "49982-49999"),
    ("ipv4/ping_group_range", "0 2147483647"),
];

/// Where a guest finds its browser. The host knows a caller by its slot, so this holds no secret.
pub const BROWSER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_IP, 9222);

/// Where the agent sends an [`UnseenExit`], as JSON in one datagram.
pub const UNSEEN_EXITS: SocketAddrV4 = SocketAddrV4::new(GATEWAY_IP, CONTROL_PORT);

/// The variable that has a sandbox's id. A guest that no user has lacks it.
pub const SANDBOX_ID_VARIABLE: &str = "E2B_SANDBOX_ID";

/// A command's PATH, unless it is given one.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Where in the initramfs the agent finds the kernel modules that it needs to boot. It loads them
/// in order of name.
pub const MODULE_DIR: &str = "modules";
/// The program that loads the other modules, in the image that has them.
pub const MODPROBE: &str = "bin/modprobe";
/// The kernel parameter that tells the agent how many devices make up the root. The one after
/// those has the kernel's modules.
pub const LAYER_COUNT_PARAMETER: &str = "SANDBOXD_LAYERS";
/// With this one, the layers are partitions of the first device, and the agent mounts its root only
/// when it gets a [`Root`].
pub const PARTITIONS_PARAMETER: &str = "SANDBOXD_PARTITIONS";
/// With this one, the guest runs a build's steps, so all that it writes must go to the overlay.
pub const BUILD_PARAMETER: &str = "SANDBOXD_BUILD";
/// With this one, the guest runs Buildah. Only its first layer is its root. The others belong to the
/// images that a Dockerfile names, and each is mounted at its [`layer_folder`]. A container's agent
/// gets this as a variable, and then leaves its commands the right to mount.
pub const BUILDAH_PARAMETER: &str = "SANDBOXD_BUILDAH";
/// With this one, the agent starts systemd.
pub const SYSTEMD_PARAMETER: &str = "SANDBOXD_SYSTEMD";
/// With this one, they are the block devices that follow the guest's own disk, and not pmem.
pub const BLOCK_ROOT_PARAMETER: &str = "SANDBOXD_BLOCK_ROOT";

/// In a guest that runs Buildah, this folder lies on the disk itself, and not in the overlay.
pub const BUILDAH_FOLDER: &str = "/var/lib/containers";

/// Where the layer of this index is mounted. Only a guest that runs Buildah has it in its root.
pub fn layer_folder(index: usize) -> String {
    format!("/layer{index}")
}

/// Completes a guest's root. It comes before the first [`Identity`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    /// The length in bytes of each layer on the first device, lowest first. It is empty if the root
    /// is mounted already.
    pub partitions: Vec<u64>,
    /// Whether the files are those of an image, which no build has prepared.
    pub is_image: bool,
    /// A folder that an image must have.
    pub workdir: Option<String>,
}

/// Everything that makes one clone differ from the next. It comes at each start of a VMM. A guest
/// that has this hostname already is being resumed, and keeps its records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub unix_nanos: u64,
    pub entropy: [u8; 32],
    pub hostname: String,
    pub machine_id: String,
    /// With none, envd asks for no token.
    pub access_token: Option<String>,
    pub env: BTreeMap<String, String>,
    /// Who runs a command that names no user.
    pub user: String,
    /// Where a command starts that names no folder. With none, in its user's home.
    pub workdir: Option<String>,
    /// Why it has booted, if its last VM was lost or rebooted. This opens its journal.
    #[serde(default)]
    pub boot_reason: Option<String>,
    /// Whether it has booted only so that its files can be read. It then starts no services.
    #[serde(default)]
    pub is_for_reading: bool,
    /// The guest keeps those that it has already, with their open files, and unmounts any others.
    #[serde(default)]
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The volume's id, which `df` shows.
    pub id: String,
    pub path: String,
    pub is_read_only: bool,
    pub source: MountSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSource {
    /// The daemon will connect it to a server.
    Server,
    /// It has no server any more. It is mounted all the same, so that no program takes the empty
    /// folder for it, and each use fails.
    Missing,
    /// The read-only device of this index.
    Image(u8),
}

/// Readies the guest for a snapshot, until the next [`Wake`] or [`Identity`]. Commands are frozen,
/// so that none runs in a clone before its clock and its entropy are fresh. Each write is flushed,
/// since Cloud Hypervisor otherwise keeps its qcow2 tables in memory, even while it is paused.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settle {
    /// Whether to wait for all that the guest has yet to write, or for a few seconds at most.
    pub whole: bool,
}

/// Follows a stop after which the same VMM runs on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wake {
    pub unix_nanos: u64,
}

/// When a VM's guest must run again if no packet reaches it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NextTimer {
    /// Zero if it has work to do now, and none if no process waits for a time.
    pub millis: Option<u64>,
}

/// Asks a VM's guest to clear the pages that it has freed, so that the host needn't keep them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trim {
    /// How much of the guest's memory the host holds for it alone.
    pub host_bytes: u64,
    /// Whether to free the clean part of its page cache first.
    pub drops_cache: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trimmed {
    pub bytes: u64,
}

/// A build's COPY step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copy {
    /// A path in the tar, or the pattern by which the tar's files were chosen.
    pub source: String,
    /// Absolute. With a slash at its end, it is a folder.
    pub destination: String,
    /// `user` or `user:group`, by name or by number.
    pub owner: String,
    pub mode: Option<u32>,
}

impl Copy {
    /// Puts all that the tar has in `folder`, as root's.
    pub fn all_to(folder: &str) -> Self {
        Self { source: ".".into(), destination: folder.into(), owner: "0:0".into(), mode: None }
    }
}

/// The guest's own view of its resources. Sizes are in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub unix_seconds: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f32,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

/// The end of a command whose first client has gone, so that the daemon can't see it pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UnseenExit {
    pub pid: u32,
    pub exit_code: i32,
}

/// One line of a sandbox's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalEntry {
    pub unix_millis: i64,
    pub level: Level,
    pub message: String,
    pub fields: BTreeMap<String, String>,
}
