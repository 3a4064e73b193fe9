//! One-sided RDMA reads of files, over InfiniBand or RoCE. rdma-core's library is loaded when a
//! device is first opened, so the daemon runs without it.
//!
//! A [`Domain`] has some files' [`Region`]s, and a [`Responder`] for each reader. The two sides swap
//! their [`Endpoint`]s by some other link. From then on the [`Reader`] needs nothing of the other
//! side's CPU, and can reach only the regions of that one domain.

#![expect(unsafe_code, reason = "this crate exists to call rdma-core")]

mod device;
mod domain;
mod queue_pair;
mod reader;
mod verbs;

pub use device::Device;
pub use domain::{Domain, Region, Responder};
pub use queue_pair::Endpoint;
pub use reader::{Read, Reader};
