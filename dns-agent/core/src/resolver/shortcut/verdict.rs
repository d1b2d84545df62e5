//! Where a search would end, given what is known of its steps.
//!
//! Resolvers agree on only one thing: after NXDOMAIN for both types they go on. After an error or a
//! name without addresses, some go on and some stop, so those are left to the resolver.

use super::step::{A, AAAA, State, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// A server has yet to answer.
    Open,
    /// The search ends at this step, with addresses.
    EndsAt(usize),
    /// It ends without addresses.
    NoAddress,
    /// A step has failed, or its two types disagree.
    InDoubt,
}

/// Which queries wait for the verdict.
#[derive(Clone, Copy, PartialEq)]
pub enum Waiting {
    OnlyA,
    Both,
    /// Its twin for A may have had the shortcut, so a failure of AAAA at a step that A has passed is no
    /// reason to stop.
    LateAaaa,
    /// The same, and nor is silence. musl would give up here, where on the long way it goes on.
    OverdueAaaa,
    /// A query for A beside a late AAAA. It must pass every step that the other will.
    ABesideLateAaaa,
}

pub fn judge(steps: &[Step], waiting: Waiting) -> Verdict {
    let is_overdue = waiting == Waiting::OverdueAaaa;
    let is_late = !matches!(waiting, Waiting::OnlyA | Waiting::Both);
    let needs_only_a = matches!(waiting, Waiting::OnlyA | Waiting::ABesideLateAaaa);
    for (at, step) in steps.iter().enumerate() {
        let (a, aaaa) = (&step.lookups[A].state, &step.lookups[AAAA].state);
        let (a, aaaa) = match (a, aaaa) {
            (State::Failed, _) => return Verdict::InDoubt,
            (State::Known(a), State::Failed) if is_late && !a.exists() => continue,
            (State::Known(a), State::Unknown) if is_overdue && !a.exists() => continue,
            (_, State::Failed) => return Verdict::InDoubt,
            (State::Known(a), State::Known(aaaa)) => (a, aaaa),
            (State::Known(a), State::Unknown) if needs_only_a => (a, a),
            _ => return Verdict::Open,
        };
        match (a.exists(), aaaa.exists()) {
            (false, false) => {}
            (true, true) if a.answer.is_positive() || aaaa.answer.is_positive() => {
                return Verdict::EndsAt(at);
            }
            (true, true) => return Verdict::NoAddress,
            _ => return Verdict::InDoubt,
        }
    }
    Verdict::NoAddress
}
