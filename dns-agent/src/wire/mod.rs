//! DNS messages and the frames that carry them. Nothing here does I/O.

mod answer;
pub mod frame;
mod name;
mod query;
pub mod text;

pub use answer::{Answer, Run, Sections};
pub use name::{InvalidName, Name};
pub use query::{Query, Question, Rejection};
