//! Gets questions answered by other servers: picks a server for each attempt, tracks the servers'
//! health, and bounds what the agent holds and what it adds to their load.

mod attempt;
mod budget;
mod connections;
mod dispatch;
mod floods;
mod history;
mod loops;
mod member;
mod outside_domains;
mod pool;
mod query_keys;
mod question;
mod rtt;
mod schedule;
mod shares;

pub use self::{
    attempt::{
        Attempt, AttemptKind, AttemptResult, DEADLINE, Delivery, Failure, Purpose, QuestionId,
        RoutedQuestion,
    },
    connections::{Connection, ConnectionId, ConnectionPool, MAX_PIPELINED},
    dispatch::{Forwarder, ForwarderEvent, Request},
    loops::is_loop_probe,
    member::{Health, Member},
    outside_domains::DomainCounts,
    pool::Pool,
    question::Waiter,
    shares::{Origin, Shares},
};
