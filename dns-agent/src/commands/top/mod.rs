//! `dns-agent top`

mod screen;
mod view;
mod window;

pub use self::{screen::run, window::Order};
