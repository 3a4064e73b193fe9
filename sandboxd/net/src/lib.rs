//! A sandbox's network.
//!
//! Each guest is alone behind a tap in a namespace that has no other link. The daemon reaches it
//! by opening sockets in that namespace. What the guest sends outward ends at sockets there too,
//! and the [`egress`] process carries it on from the host. So the host has no bridge, NAT,
//! forwarding or address plan, and guests have no path to each other.

pub mod channel;
pub mod egress;
mod exchange;
mod link;
mod namespace;
mod reactor;

pub use exchange::exchange;
pub use namespace::Namespace;
pub use reactor::register;
