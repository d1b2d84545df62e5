//! The numbered Services that the benchmark creates and asks for.

use std::net::{IpAddr, Ipv4Addr};

use hickory_proto::rr::RecordType;
use reflex_lab::{
    client::{query, shop_fqdn},
    objects,
};
use serde_json::Value;

use crate::generator::CheckedQuery;

pub const SERVICES: usize = 1000;

pub fn service_name(number: usize) -> String {
    shop_fqdn(&format!("service-{number}"))
}

pub fn service_address(number: usize) -> IpAddr {
    Ipv4Addr::from(0x0a60_0100 + number as u32).into()
}

pub fn service(number: usize) -> Value {
    objects::service(&format!("service-{number}"), &[&service_address(number).to_string()])
}

pub fn service_query(number: usize) -> CheckedQuery {
    CheckedQuery::new(&query(&service_name(number), RecordType::A), &[service_address(number)])
}

/// Up to 32 endpoint addresses that no other headless Service has.
pub fn endpoints(number: usize, count: usize) -> Vec<IpAddr> {
    let first = 0x0a80_0000 + 32 * number as u32;
    (first..first + count as u32).map(|bits| Ipv4Addr::from(bits).into()).collect()
}

pub fn slice(service: &str, addresses: &[IpAddr]) -> Value {
    objects::slice(service, &Vec::from_iter(addresses.iter().map(|&address| ("", address))))
}
