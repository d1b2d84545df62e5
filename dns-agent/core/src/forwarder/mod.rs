//! Gets questions answered by other servers: picks a server for each attempt, tracks the servers'
//! health, and limits how much is asked at once.

mod attempt;
mod budget;
mod dispatch;
mod limits;
mod loops;
mod member;
mod pool;
mod schedule;
mod waiters;

pub use self::{
    attempt::{Attempt, AttemptKind, AttemptResult, Failure, Purpose, QuestionId, RoutedQuestion},
    dispatch::{Forwarder, ForwarderEvent},
    member::{Health, Member},
    pool::Pool,
    waiters::Origin,
};
