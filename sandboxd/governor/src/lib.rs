//! Shares the host's memory, disk and CPU among the running sandboxes and browsers, so that a
//! shortage makes work wait and never ends it.
//!
//! One thread measures and decides, many times a second when room is short. `memory` holds the
//! decisions, with no I/O. Each jail has a task, in `sleep`, that carries them out:
//!
//! ```text
//!            it is idle                       a packet, a request or its timer
//!  awake --------------> leaving --> asleep ----------------------------------.
//!   ^  \---------------> leaving ------------------------> waiting <----------'
//!   |    its turn is over                                     | there is room
//!   '------------------------------------------- arriving <---'
//! ```
//!
//! A jail that can't leave stays awake. Apart from this, a jail is frozen while it grows faster
//! than others can leave, and while it writes past its team's share of the disk. None of this is in
//! the database: a sandbox's task sees a VM that runs.

mod bandwidth;
mod cpu;
mod disk;
mod disk_watch;
mod governor;
mod member;
mod memory;
mod monitor;
mod sample;
mod sleep;
mod starts;

pub use governor::{Governor, Parts};
pub use member::{Awake, Governed};
pub use memory::Pressure;
pub use starts::Room;
