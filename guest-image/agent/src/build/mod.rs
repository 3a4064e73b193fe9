//! What a template's build needs of the guest besides commands.

mod copy;
mod layer;

pub use copy::copy;
pub use layer::layer;
