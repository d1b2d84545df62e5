//! An entry as a dnstap message. The tags and values are those of dnstap's schema.

use std::{
    net::IpAddr,
    time::{SystemTime, UNIX_EPOCH},
};

use hickory_proto::op::MessageType;
use prost::Message as _;
use reflex_core::{event::QueryEvent, model::Key};
use serde::Serialize;

use super::frame_streams;

pub const CONTENT_TYPE: &[u8] = b"protobuf:dnstap.Dnstap";
const MESSAGE: i32 = 1;
const CLIENT_QUERY: i32 = 5;
const CLIENT_RESPONSE: i32 = 6;
const INET: i32 = 1;
const INET6: i32 = 2;
const UDP: i32 = 1;
const TCP: i32 = 2;

#[derive(prost::Message)]
struct Dnstap {
    #[prost(string, tag = "1")]
    identity: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(bytes = "vec", tag = "3")]
    extra: Vec<u8>,
    #[prost(message, optional, tag = "14")]
    message: Option<Exchange>,
    #[prost(int32, tag = "15")]
    kind: i32,
}

#[derive(prost::Message)]
struct Exchange {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(int32, tag = "2")]
    socket_family: i32,
    #[prost(int32, tag = "3")]
    socket_protocol: i32,
    #[prost(bytes = "vec", tag = "4")]
    query_address: Vec<u8>,
    #[prost(bytes = "vec", tag = "5")]
    response_address: Vec<u8>,
    #[prost(uint32, tag = "6")]
    query_port: u32,
    #[prost(uint32, tag = "7")]
    response_port: u32,
    #[prost(uint64, optional, tag = "8")]
    query_time_sec: Option<u64>,
    #[prost(fixed32, optional, tag = "9")]
    query_time_nsec: Option<u32>,
    #[prost(bytes = "vec", tag = "10")]
    query_message: Vec<u8>,
    #[prost(uint64, optional, tag = "12")]
    response_time_sec: Option<u64>,
    #[prost(fixed32, optional, tag = "13")]
    response_time_nsec: Option<u32>,
    #[prost(bytes = "vec", tag = "14")]
    response_message: Vec<u8>,
}

/// What the schema has no field for, with the keys of the JSON lines.
#[derive(Serialize)]
struct Extra {
    pod: Option<String>,
    hook: &'static str,
    verdict: &'static str,
    reason: &'static str,
    answered_by: Option<&'static str>,
    server: Option<String>,
    unanswered: bool,
}

/// Appends one frame: a response, or the query if no reply was seen.
pub fn append(event: &QueryEvent, node: &str, out: &mut Vec<u8>) {
    let extra = Extra {
        pod: event.pod.as_ref().map(Key::to_string),
        hook: event.handler.hook(),
        verdict: event.handler.verdict(),
        reason: event.handler.reason(),
        answered_by: event.answerer(),
        server: event.server.map(|server| server.to_string()),
        unanswered: event.is_unanswered,
    };
    let dnstap = Dnstap {
        identity: node.to_owned(),
        version: concat!("Reflex ", env!("CARGO_PKG_VERSION")).to_owned(),
        extra: serde_json::to_vec(&extra).expect("it is only text"),
        message: Some(exchange(event)),
        kind: MESSAGE,
    };
    frame_streams::append_data(&dnstap.encode_to_vec(), out);
}

fn exchange(event: &QueryEvent) -> Exchange {
    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let split = |time: Option<SystemTime>| {
        let since = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        since.map(|since| (since.as_secs(), since.subsec_nanos())).unzip()
    };
    let (query_time_sec, query_time_nsec) = split(Some(event.time));
    let (response_time_sec, response_time_nsec) =
        split(event.rcode.map(|_| event.time + event.duration));
    let message = event.reply.as_ref().map_or_else(|| rebuilt(event), |reply| reply.to_vec());
    let (kind, query_message, response_message) = match event.rcode {
        Some(_) => (CLIENT_RESPONSE, Vec::new(), message),
        None => (CLIENT_QUERY, message, Vec::new()),
    };
    Exchange {
        kind,
        socket_family: if event.source.is_ipv4() { INET } else { INET6 },
        socket_protocol: if event.is_over_tcp { TCP } else { UDP },
        query_address: octets(event.source),
        response_address: octets(event.destination),
        query_port: event.ports[0].into(),
        response_port: event.ports[1].into(),
        query_time_sec,
        query_time_nsec,
        query_message,
        response_time_sec,
        response_time_nsec,
        response_message,
    }
}

/// The query, or a truncated reply in place of one that was seen only in part.
fn rebuilt(event: &QueryEvent) -> Vec<u8> {
    let mut message = event.question.to_message(event.id, !event.question.is_plain());
    message.metadata.authentic_data = false;
    if let Some(rcode) = event.rcode {
        message.metadata.message_type = MessageType::Response;
        message.metadata.response_code = rcode;
        message.metadata.truncation = true;
    }
    message.to_vec().unwrap_or_default()
}
