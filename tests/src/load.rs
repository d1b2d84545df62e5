//! Streams of queries, bounded in time.

use std::{
    thread,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};

use crate::client::Client;

/// How long to wait for replies after the last query. It is libc's default timeout.
const GRACE: Duration = Duration::from_secs(5);

/// When one query of a stream was sent, and its reply's code if a reply came.
#[derive(Clone, Copy)]
pub struct QueryResult {
    pub sent_at: Instant,
    pub code: Option<ResponseCode>,
    /// Until the reply was read, which may be half a millisecond after it came.
    pub took: Duration,
}

/// An A query, built without a parser's cost, so that one thread can keep a high rate.
fn encode(id: u16, name: &str) -> Vec<u8> {
    let mut bytes = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split_terminator('.') {
        bytes.push(label.len() as u8);
        bytes.extend(label.bytes());
    }
    [bytes, vec![0, 0, 1, 0, 1]].concat()
}

/// Sends `rate` queries a second, whether or not they are answered. `name_of` gets their number.
pub fn stream(
    client: &Client,
    rate: u32,
    length: Duration,
    name_of: impl Fn(usize) -> String,
) -> Vec<QueryResult> {
    let socket = &client.socket;
    let started = Instant::now();
    setsockopt(socket, RcvBufForce, &(16 << 20)).unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut results = Vec::<QueryResult>::new();
    let mut buffer = [0; 1500];
    let due_after = |time: Duration| (time.as_secs_f64() * f64::from(rate)) as usize;
    let mut answered = 0;
    while answered < due_after(length) && started.elapsed() < length + GRACE {
        while results.len() < due_after(started.elapsed().min(length)) {
            let query = encode(results.len() as u16, &name_of(results.len()));
            results.push(QueryResult { sent_at: Instant::now(), code: None, took: Duration::ZERO });
            let _ = socket.send(&query);
        }
        while socket.recv(&mut buffer).is_ok() {
            // IDs wrap, so a reply counts for the latest query with its ID that still lacks one.
            let with_id = results
                .iter_mut()
                .skip(u16::from_be_bytes([buffer[0], buffer[1]]).into())
                .step_by(1 << 16);
            if let Some(result) = with_id.rev().find(|result| result.code.is_none()) {
                result.code = Some(ResponseCode::from_low(buffer[3] & 0xf));
                result.took = result.sent_at.elapsed();
                answered += 1;
            }
        }
        thread::sleep(Duration::from_micros(500));
    }
    socket.set_nonblocking(false).unwrap();
    results
}

/// Runs a stream, and `event` a third of the way through it. Returns also when `event` began.
pub fn stream_with_event(
    client: &Client,
    rate: u32,
    length: Duration,
    name_of: impl Fn(usize) -> String + Send,
    event: impl FnOnce(),
) -> (Vec<QueryResult>, Instant) {
    thread::scope(|scope| {
        let results = scope.spawn(move || stream(client, rate, length, name_of));
        thread::sleep(length / 3);
        let at = Instant::now();
        event();
        (results.join().unwrap(), at)
    })
}
