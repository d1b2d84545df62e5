//! Sends a load's lookups, and judges each reply.

mod libc;
mod lookup;
mod plain;

use std::{net::IpAddr, time::Instant};

use reflex_lab::{
    client::{Client, shop_fqdn},
    load, millis,
    scripted::address_of,
    stub::StubResolver,
};

pub use self::lookup::Lookup;
use self::{
    libc::LibcClient,
    lookup::{DENIAL, is_conclusive},
    plain::PlainClient,
};
use crate::{
    faults::Stage,
    scenario::{ClientKind, Load, Names, wide_addresses},
    servers::internet::ipv6_address_of,
    world::{SLICE_SIZE, endpoint_address, service_address},
};

/// The name of a load's lookup, and the answer to it. `stream` tells the loads of a run apart.
fn name_of(stage: &Stage, stream: usize, names: Names, number: usize) -> (String, Option<String>) {
    let label = format!("{}{stream}-{number}", stage.tag);
    let shape = &stage.world.shape;
    let outside = |name: String| (name.clone(), Some(address_of(&name).to_string()));
    let inside = |name: String, answer: &dyn ToString| (shop_fqdn(&name), Some(answer.to_string()));
    let wide = || Vec::from_iter(wide_addresses().iter().map(IpAddr::to_string)).join(" ");
    match names {
        Names::New => outside(format!("{label}.fast.example")),
        Names::Popular => outside(format!("{}-{}.popular.example", stage.tag, number % 20)),
        Names::Slow(delay) => outside(format!("{label}.ms{delay}.example")),
        Names::WideOutside => (format!("{label}.wide.example"), Some(wide())),
        Names::SilentZone => (format!("dead-{label}.silent.example"), None),
        Names::HealthyCom => outside(format!("{label}.com")),
        Names::DeadCom => (format!("dead-{label}.com"), None),
        Names::Services => {
            let number = number % shape.services;
            inside(format!("svc-{number}"), &service_address(number))
        }
        Names::WideService => inside("forty".to_owned(), &wide()),
        Names::AbsentServices => inside(label, &DENIAL),
        Names::Endpoints => {
            // The first endpoint of each slice is the one that rolls.
            let number = number * 37 % shape.endpoints;
            let number = number + usize::from(number.is_multiple_of(SLICE_SIZE));
            inside(format!("pod-{number}.big"), &endpoint_address(number))
        }
        Names::AbsentEndpoints => inside(format!("{label}.big"), &DENIAL),
        Names::Searched => {
            // Every other one has been asked for before.
            let label = if number.is_multiple_of(2) {
                label
            } else {
                format!("{}{}", stage.tag, number % 6)
            };
            let service = number % shape.services;
            let (name, found) = match number / 2 % 4 {
                0 => {
                    return (
                        format!("svc-{service}.shop"),
                        Some(service_address(service).to_string()),
                    );
                }
                1 => (format!("{label}.inner"), format!("{label}.inner.corp.test")),
                2 => return outside(format!("{label}.fast.example")),
                _ => (format!("{label}.dual.example"), format!("{label}.dual.example")),
            };
            let addresses =
                [Some(address_of(&found)), ipv6_address_of(&found)].into_iter().flatten();
            (name, Some(Vec::from_iter(addresses.map(|it| it.to_string())).join(" ")))
        }
        Names::NewService => inside(format!("new-{}", stage.tag), &stage.new_service_address()),
    }
}

/// `stubs` has glibc's resolver, and then musl's, if a load needs either.
pub fn send(stage: &Stage, stubs: &[StubResolver], stream: usize, load: &Load) -> Vec<Lookup> {
    let from = stage.world.client(load.from);
    let started_at = Instant::now();
    let mut lookups = Vec::from_iter((0..load.count).map(|number| {
        let (name, expected) = name_of(stage, stream, load.names, number);
        let started_at = started_at + load.gap() * number as u32;
        Lookup { name, started_at, took: None, answer: None, expected }
    }));
    let plain = |attempts, patience| PlainClient { load: *load, attempts, patience };
    match load.client {
        ClientKind::Libc(libc) => {
            let stub = stubs[libc as usize].clone();
            LibcClient::new(stub, from, stream, load, &stage.world.shape).look_up_all(load, lookups)
        }
        ClientKind::OneSocket => {
            let name_of = |number: usize| lookups[number].name.clone();
            let results = load::stream(&Client::new(from), load.rate, load.length(), name_of);
            for (lookup, result) in lookups.iter_mut().zip(results) {
                lookup.answer = result.code.filter(is_conclusive).map(|code| code.to_string());
            }
            lookups
        }
        ClientKind::Once => from.enter(|| plain(1, millis(5000)).look_up_all(lookups)),
        ClientKind::Retrying => from.enter(|| plain(3, millis(2000)).look_up_all(lookups)),
    }
}
