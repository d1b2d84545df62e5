//! Decides which Pod a veth belongs to, from routes and addresses and never from traffic.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use crate::model::Pod;

/// What the node says about the veths that are not bound yet.
#[derive(Default)]
pub struct Evidence {
    /// The interface to which the node routes an address. A pod cannot change that.
    pub routes: HashMap<IpAddr, u32>,
    /// The addresses at the far end of each veth. A privileged pod can set those as it likes.
    pub peers: HashMap<u32, Vec<IpAddr>>,
}

#[derive(Default)]
pub struct Bindings {
    bound: HashMap<u32, Arc<Pod>>,
    /// Pods whose veth has gone. A new veth with one of their addresses belongs to a new pod, whose
    /// object has not arrived yet.
    detached: Vec<Arc<Pod>>,
}

/// What stays the same for as long as a pod keeps its network namespace.
fn sandbox(pod: &Pod) -> (&str, Option<&IpAddr>) {
    (&pod.uid, pod.addresses.first())
}

impl Bindings {
    pub fn pod_on(&self, veth: u32) -> Option<&Pod> {
        self.bound.get(&veth).map(|pod| &**pod)
    }

    /// Drops the bindings whose pod or veth has gone, and returns the pods that still need a veth.
    pub fn revise(&mut self, veths: &HashSet<u32>, pods: &[Arc<Pod>]) -> Vec<Arc<Pod>> {
        let by_sandbox = HashMap::<_, _>::from_iter(pods.iter().map(|pod| (sandbox(pod), pod)));
        let current = |old: &Pod| by_sandbox.get(&sandbox(old)).map(|&pod| pod.clone());
        self.detached
            .extend(self.bound.extract_if(|veth, _| !veths.contains(veth)).map(|(_, pod)| pod));
        self.detached.retain(|pod| current(pod).is_some());
        self.bound.retain(|_, pod| current(pod).map(|new| *pod = new).is_some());
        let known = self.bound.values().chain(&self.detached).map(|pod| sandbox(pod));
        let known = HashSet::<_>::from_iter(known);
        let is_known = |pod: &Pod| known.contains(&sandbox(pod));
        pods.iter().filter(|pod| !pod.addresses.is_empty() && !is_known(pod)).cloned().collect()
    }

    /// Binds each pod that has exactly one candidate veth, unless another pod has the same one.
    pub fn bind(&mut self, unbound: &[Arc<Pod>], evidence: &Evidence) {
        let mut claims = HashMap::<u32, Vec<&Arc<Pod>>>::new();
        let mut holders = HashMap::<IpAddr, Vec<u32>>::new();
        for (&veth, addresses) in &evidence.peers {
            addresses.iter().for_each(|&address| holders.entry(address).or_default().push(veth));
        }
        for pod in unbound {
            let mut veths = HashSet::<u32>::from_iter(
                pod.addresses.iter().filter_map(|address| evidence.routes.get(address)).copied(),
            );
            if veths.is_empty() {
                veths.extend(holders.get(&pod.addresses[0]).into_iter().flatten());
            }
            if let [veth] = Vec::from_iter(veths)[..] {
                claims.entry(veth).or_default().push(pod);
            }
        }
        for (veth, pods) in claims {
            if let [pod] = pods[..] {
                self.bound.entry(veth).or_insert_with(|| pod.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Key;

    fn address(host: u8) -> IpAddr {
        [10, 0, 0, host].into()
    }

    fn pod(uid: &str, host: u8) -> Arc<Pod> {
        Arc::new(Pod {
            key: Key::new("shop", uid),
            uid: uid.into(),
            addresses: vec![address(host)],
            ..Pod::default()
        })
    }

    /// The pod on each veth, given the host part of the address at its far end.
    fn bind_all(
        bindings: &mut Bindings,
        veths: &[(u32, u8)],
        pods: &[Arc<Pod>],
    ) -> Vec<Option<String>> {
        let unbound = bindings.revise(&veths.iter().map(|veth| veth.0).collect(), pods);
        let peers = veths.iter().map(|&(veth, host)| (veth, vec![address(host)])).collect();
        bindings.bind(&unbound, &Evidence { peers, ..Evidence::default() });
        veths.iter().map(|veth| bindings.pod_on(veth.0).map(|pod| pod.uid.clone())).collect()
    }

    #[test]
    fn a_reused_address_waits_for_its_own_pod() {
        let mut bindings = Bindings::default();
        let [old, new] = ["old", "new"].map(|uid| pod(uid, 5));
        assert_eq!(
            bind_all(&mut bindings, &[(1, 5)], std::slice::from_ref(&old)),
            [Some("old".into())]
        );
        assert_eq!(bind_all(&mut bindings, &[(2, 5)], std::slice::from_ref(&old)), [None]);
        assert_eq!(bind_all(&mut bindings, &[(2, 5)], &[old, new]), [Some("new".into())]);
    }

    #[test]
    fn an_ambiguous_address_binds_nothing() {
        assert_eq!(
            bind_all(&mut Bindings::default(), &[(1, 5), (2, 5)], &[pod("a", 5)]),
            [None, None]
        );
        assert_eq!(
            bind_all(&mut Bindings::default(), &[(1, 5)], &[pod("a", 5), pod("b", 5)]),
            [None]
        );
    }

    #[test]
    fn a_route_outweighs_what_a_pod_claims() {
        let mut bindings = Bindings::default();
        let evidence =
            Evidence { routes: [(address(5), 1)].into(), peers: [(2, vec![address(5)])].into() };
        bindings.bind(&[pod("a", 5)], &evidence);
        assert!(bindings.pod_on(1).is_some() && bindings.pod_on(2).is_none());
    }
}
