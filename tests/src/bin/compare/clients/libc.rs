//! Lookups through `getaddrinfo`.

use std::{
    net::IpAddr,
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use reflex_lab::{
    millis, namespace::Namespace, node::DNS, scripted::address_of, stub::StubResolver,
};

use super::lookup::Lookup;
use crate::{
    scenario::{Load, Names, Shape, Transport},
    servers::internet::ipv6_address_of,
};

/// Over TCP glibc waits for ever, so a lookup that takes this long has failed.
const HANG_LIMIT: Duration = Duration::from_secs(30);

pub struct LibcClient {
    stub: StubResolver,
    /// The client's network namespace, with an `/etc` that only this load sees.
    namespace: Namespace,
}

impl LibcClient {
    /// Clients in one pod differ in their options, and the agent reads the node's `resolv.conf`. So
    /// each load has a file of its own, as a container does.
    pub fn new(
        stub: StubResolver,
        from: &Namespace,
        stream: usize,
        load: &Load,
        shape: &Shape,
    ) -> Self {
        let mut namespace = from.clone();
        namespace.root = from.root.join(format!("load-{stream}"));
        let search = "shop.svc.cluster.local svc.cluster.local cluster.local";
        let more = if shape.has_search_shortcut { "corp.test" } else { "" };
        let option = if load.transport == Transport::Tcp { "use-vc" } else { "" };
        let text = format!("nameserver {DNS}\nsearch {search} {more}\noptions ndots:5 {option}\n");
        namespace.write("etc/resolv.conf", text);
        namespace.write("etc/nsswitch.conf", "hosts: dns\n");
        namespace.write("run/.keep", "");
        Self { stub, namespace }
    }

    pub fn look_up_all(&self, load: &Load, mut lookups: Vec<Lookup>) -> Vec<Lookup> {
        let names = Vec::from_iter(lookups.iter().map(|lookup| lookup.name.clone()));
        let mut results = thread::scope(|scope| {
            let (_running, has_ended) = channel();
            scope.spawn(move || self.end_hung_lookups(load.length() + HANG_LIMIT, &has_ended));
            self.stub.look_up_concurrently(&self.namespace, &names, load.gap())
        });
        // They are printed as they end, and some share a name.
        for lookup in &mut lookups {
            let at = results.iter().position(|result| result.name == lookup.name).unwrap();
            let result = results.swap_remove(at);
            let addresses = Vec::from_iter(result.addresses.iter().map(ToString::to_string));
            let has_succeeded = !addresses.is_empty()
                && result.took < HANG_LIMIT
                && !(load.names == Names::Searched && hides_failure(lookup, &result.addresses));
            lookup.answer = has_succeeded.then(|| addresses.join(" "));
            lookup.took = Some(result.took);
        }
        lookups
    }

    /// Aborts the client's connections until it ends, since it opens more for its search list.
    fn end_hung_lookups(&self, mut wait: Duration, has_ended: &Receiver<()>) {
        while has_ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            self.namespace.run(&format!("ss --kill --tcp dst {DNS}:53"));
            wait = millis(200);
        }
    }
}

/// Libc does not report every query that fails. It returns the other family's addresses, or goes on
/// through the search list to the bare name. Such a lookup counts as failed in either run.
fn hides_failure(lookup: &Lookup, addresses: &[IpAddr]) -> bool {
    let expected = lookup.expected.iter().flat_map(|answer| answer.split(' '));
    let expected = Vec::from_iter(expected.map(|address| address.parse::<IpAddr>().unwrap()));
    let of_bare_name = [Some(address_of(&lookup.name)), ipv6_address_of(&lookup.name)];
    let is_explained = |it: &IpAddr| expected.contains(it) || of_bare_name.contains(&Some(*it));
    addresses != expected && addresses.iter().all(is_explained)
}
