//! A sandbox's network.
//!
//! Each guest is alone behind a tap, in a namespace that has no other link. The daemon reaches the
//! guest by opening sockets in that namespace. The guest's outbound traffic ends at sockets there
//! too, and the [`egress`] process forwards it from the host. So the host needs no bridge, NAT, IP
//! forwarding or address plan, and guests can't reach each other.

pub mod channel;
pub mod egress;
mod exchange;
mod namespace;
mod reactor;

pub use exchange::{PooledStream, ReplyBody, exchange};
pub use namespace::{Namespace, TrafficWatch};
pub use reactor::register;
