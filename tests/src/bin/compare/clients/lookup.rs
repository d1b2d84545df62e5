//! One lookup, and whether its answer is right.

use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;

use crate::scenario::Names;

pub const DENIAL: &str = "NXDOMAIN";

pub struct Lookup {
    pub name: String,
    pub started_at: Instant,
    /// `None` if it is not measured.
    pub took: Option<Duration>,
    /// The reply's summary. `None` if there was none, or only an error.
    pub answer: Option<String>,
    /// What cluster DNS says. `None` for a name that is never answered.
    pub expected: Option<String>,
}

impl Lookup {
    /// A denial is right until the new Service has existed for as long as that may take to spread.
    pub fn is_wrong(&self, names: Names, denials_end_at: Option<Instant>) -> bool {
        let may_deny =
            names == Names::NewService && denials_end_at.is_none_or(|at| self.started_at < at);
        self.answer.is_some() && self.answer != self.expected && !(may_deny && self.is_denial())
    }

    pub fn is_denial(&self) -> bool {
        self.answer.as_deref() == Some(DENIAL)
    }
}

pub fn is_conclusive(code: &ResponseCode) -> bool {
    !matches!(code, ResponseCode::ServFail | ResponseCode::Refused)
}
