//! Which interfaces are hooked, where, and for whom.

use std::net::IpAddr;

use reflex_core::hooks::{
    AttachPoint, Evidence, Filters, HookGoal, HookPlan, HookSettings, Interface, NodeNetwork,
    Planner, TrustedClients, VethPeer, XdpMode,
};

use crate::builders::{key, pod};

const POD: [u8; 4] = [10, 1, 0, 5];
const DNS: [u8; 4] = [10, 96, 0, 10];

fn interface(index: u32, name: &str) -> Interface {
    Interface { index, name: name.to_owned(), is_ethernet: true, ..Interface::default() }
}

/// An uplink with this driver, and a pod's veth.
fn node(driver: &str) -> NodeNetwork {
    let nic = Interface { driver: Some(driver.to_owned()), ..interface(2, "eth0") };
    let veth =
        Interface { peer: Some(VethPeer { namespace: 0, index: 2 }), ..interface(3, "veth0") };
    NodeNetwork { interfaces: vec![nic, veth], uplinks: [2].into(), addresses: Vec::new() }
}

fn goal() -> HookGoal {
    let pods = Some(vec![pod("shop/client", &["10.1.0.5"]).into()]);
    HookGoal { is_on: true, pods, served: vec![DNS.into()], ..HookGoal::default() }
}

fn planner(named_nics: &[&str], has_tcx: bool) -> Planner {
    let settings = HookSettings {
        pod_interfaces: Vec::new(),
        named_nics: named_nics.iter().map(ToString::to_string).collect(),
        hooks_uplinks: true,
        xdp_mode: XdpMode::Auto,
        listen: Vec::new(),
    };
    Planner::new(settings, has_tcx)
}

fn plan(planner: &mut Planner, node: &NodeNetwork, goal: &HookGoal) -> HookPlan {
    let request = planner.evidence_needed(node, goal);
    let peers = request.peers.into_iter().map(|(veth, _)| (veth, vec![POD.into()])).collect();
    planner.plan(node, goal, Evidence { peers, ..Evidence::default() })
}

fn hooked(plan: &HookPlan) -> Vec<&str> {
    plan.hooks.iter().map(|hook| hook.interface.name.as_str()).collect()
}

#[test]
fn a_veth_trusts_its_pod_and_a_nic_trusts_the_allowed_hosts() {
    let mut planner = planner(&[], true);
    let plan = plan(&mut planner, &node("sfc"), &goal());
    let its_pod = TrustedClients::Pod {
        key: Some(key("shop/client")),
        addresses: vec![POD.into()],
        may_steer: true,
    };
    assert_eq!(
        Vec::from_iter(plan.hooks.into_iter().map(|hook| (hook.attach_point, hook.trusted))),
        [
            (AttachPoint::Veth, its_pod),
            (AttachPoint::Nic(XdpMode::Native), TrustedClients::AllowedHosts)
        ]
    );
    assert!([POD, DNS].iter().all(|&own| plan.own_addresses.contains(&IpAddr::from(own))));
    let again = planner.evidence_needed(&node("sfc"), &goal());
    assert!(again.peers.is_empty() && again.routes.is_empty(), "a bound pod costs no lookup");
}

#[test]
fn a_bypassed_pod_is_not_hooked_and_a_backend_is_not_steered() {
    let plan_for = |goal| plan(&mut planner(&[], true), &node("sfc"), &goal);
    assert_eq!(
        hooked(&plan_for(HookGoal { bypassed: ["shop/client".to_owned()].into(), ..goal() })),
        ["eth0"]
    );
    assert!(plan_for(HookGoal { is_on: false, ..goal() }).hooks.is_empty());
    let as_backend = plan_for(HookGoal { backends: vec![POD.into()], ..goal() });
    assert!(matches!(as_backend.hooks[0].trusted, TrustedClients::Pod { may_steer: false, .. }));
    let from_manifests = plan_for(HookGoal { pods: None, ..goal() });
    assert!(matches!(from_manifests.hooks[0].trusted, TrustedClients::Pod { key: None, .. }));
}

#[test]
fn xdp_is_used_unasked_only_where_it_is_harmless() {
    let vlan = Interface { vlan_parent: Some(2), ..interface(4, "eth0.7") };
    for (driver, other, named, expected) in [
        ("ena", None, &[][..], XdpMode::Tc),
        ("ena", None, &["eth0"], XdpMode::Native),
        ("sfc", Some(interface(4, "cilium_host")), &[], XdpMode::Tc),
        ("sfc", Some(vlan), &["eth0"], XdpMode::Tc),
    ] {
        let mut node = node(driver);
        node.interfaces.extend(other);
        let plan = plan(&mut planner(named, true), &node, &goal());
        assert_eq!(plan.hooks[1].attach_point, AttachPoint::Nic(expected), "{node:?}");
    }
}

#[test]
fn another_filter_ends_steering_with_tcx_and_the_hook_without() {
    let mut node = node("sfc");
    node.interfaces[1].filters = Some(Filters { has_foreign: true, ..Filters::default() });
    let with_tcx = plan(&mut planner(&[], true), &node, &goal());
    assert!(matches!(with_tcx.hooks[0].trusted, TrustedClients::Pod { may_steer: false, .. }));
    let without = plan(&mut planner(&[], false), &node, &goal());
    assert_eq!(hooked(&without), ["eth0"]);
    assert!(without.warnings.first().unwrap().starts_with("\"veth0\" has another tc filter"));
}

#[test]
fn an_address_on_the_node_belongs_to_another_cache_unless_kube_proxy_put_it_there() {
    for (name, is_served) in [("nodelocaldns", false), ("kube-ipvs0", true)] {
        let mut node = node("sfc");
        node.interfaces.push(interface(4, name));
        node.addresses.push((DNS.into(), 4));
        let plan = plan(&mut planner(&[], true), &node, &goal());
        assert_eq!((plan.served.len(), plan.warnings.is_empty()), (is_served.into(), is_served));
    }
}
