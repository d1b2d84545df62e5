//! Which interfaces are hooked, where, and for whom.

use std::{
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use dns_common::maps::INSIDE_POD;
use reflex_core::{
    hooks::{
        AttachPoint, Evidence, Filters, HookGoal, HookPlan, HookSettings, Interface,
        NamedNamespace, NoCheck, NodeNetwork, Planner, Sandbox, TrustedClients, VethPeer, XdpMode,
    },
    model::Pod,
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
    NodeNetwork { interfaces: vec![nic, veth], uplinks: [2].into(), ..NodeNetwork::default() }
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
        netns_dir: Default::default(),
        proc_dir: Default::default(),
    };
    Planner::new(settings, has_tcx)
}

fn plan(planner: &mut Planner, node: &NodeNetwork, goal: &HookGoal) -> HookPlan {
    plan_at(planner, node, goal, Instant::now())
}

fn plan_at(planner: &mut Planner, node: &NodeNetwork, goal: &HookGoal, now: Instant) -> HookPlan {
    let request = planner.evidence_needed(node, goal, now);
    let peers = request.peers.into_iter().map(|(veth, _)| (veth, vec![POD.into()])).collect();
    planner.plan(node, goal, Evidence { peers, ..Evidence::default() }, now)
}

/// The same node, with a namespace at the far end of the veth in which these pods have processes.
fn node_with_sandbox(owners: &[&str]) -> NodeNetwork {
    let sandbox = Sandbox {
        link: INSIDE_POD | 1,
        namespace: NamedNamespace { path: Path::new("cni-1").into(), inode: 1 },
        id_on_node: Some(0),
        interfaces: vec![interface(2, "pod0")],
        addresses: vec![(POD.into(), 2), ("fe80::1".parse().unwrap(), 2)],
        exit: Some(2),
        owners: owners.iter().map(ToString::to_string).collect(),
    };
    NodeNetwork { sandboxes: vec![sandbox], ..node("sfc") }
}

fn goal_with(pods: impl IntoIterator<Item = Pod>) -> HookGoal {
    HookGoal { pods: Some(pods.into_iter().map(Into::into).collect()), ..goal() }
}

/// Where the pod's hook is, and why it is not checked.
fn pod_hook(plan: &HookPlan) -> Option<(AttachPoint, Option<NoCheck>)> {
    plan.hooks.iter().find_map(|hook| match &hook.trusted {
        TrustedClients::Pod { no_check, addresses, .. } => {
            assert_eq!(addresses, &[IpAddr::from(POD)]);
            Some((hook.attach_point, *no_check))
        }
        _ => None,
    })
}

fn hooked(plan: &HookPlan) -> Vec<&str> {
    plan.hooks.iter().map(|hook| hook.interface.name.as_str()).collect()
}

#[test]
fn a_veth_trusts_its_pod_and_a_nic_trusts_the_allowed_hosts() {
    let mut planner = planner(&[], true);
    let plan = plan(&mut planner, &node("sfc"), &goal());
    let its_pod = TrustedClients::Pod {
        namespace: None,
        key: Some(key("shop/client")),
        addresses: vec![POD.into()],
        may_steer: true,
        no_check: Some(NoCheck::NoNamespace),
    };
    assert_eq!(
        Vec::from_iter(plan.hooks.into_iter().map(|hook| (hook.attach_point, hook.trusted))),
        [
            (AttachPoint::Veth, its_pod),
            (AttachPoint::Nic(XdpMode::Native), TrustedClients::AllowedHosts)
        ]
    );
    assert!([POD, DNS].iter().all(|&own| plan.own_addresses.contains(&IpAddr::from(own))));
    let again = planner.evidence_needed(&node("sfc"), &goal(), Instant::now());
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
        ("ena", None, &["eth0"], XdpMode::Tc),
        ("qede", None, &[], XdpMode::Tc),
        ("sfc", None, &[], XdpMode::Native),
        ("sfc", Some(interface(4, "cilium_host")), &["eth0"], XdpMode::Native),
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
fn an_address_on_the_node_belongs_to_another_cache_only_if_that_answers_there() {
    for is_answered in [true, false] {
        let mut node = node("sfc");
        node.interfaces.push(interface(4, "any0"));
        node.addresses.push((DNS.into(), 4));
        node.answered_locally.extend(is_answered.then(|| IpAddr::from(DNS)));
        let plan = plan(&mut planner(&[], true), &node, &goal());
        assert_eq!((plan.served.is_empty(), plan.warnings.is_empty()), (is_answered, !is_answered));
    }
}

#[test]
fn a_cgroup_binds_a_pod_before_its_address_is_reported_and_any_doubt_binds_nothing() {
    let starting = || Pod { awaits_address: true, ..pod("shop/client", &[]) };
    let running = || pod("shop/client", &["10.1.0.5"]);
    let mirror = Pod { static_uid: Some("hash".into()), ..starting() };
    let checked = Some((AttachPoint::Veth, None));
    for (owners, pods, expected) in [
        (&["shop/client"][..], vec![starting()], checked),
        (&["hash"], vec![mirror], checked),
        (
            &["shop/client", "kube-system/cni"],
            vec![starting(), pod("kube-system/cni", &[])],
            checked,
        ),
        (&["shop/client"], vec![pod("shop/client", &["10.1.0.99"])], checked),
        (&[], vec![running()], checked),
        (&[], vec![starting()], None),
        (&["shop/unknown"], vec![running()], None),
        (&["shop/client", "shop/other"], vec![running(), pod("shop/other", &["10.1.0.6"])], None),
        (&["shop/client"], vec![Pod { controls_network: true, ..starting() }], None),
        (&["shop/client"], vec![Pod { has_runtime_class: true, ..starting() }], None),
    ] {
        let plan =
            plan(&mut planner(&[], true), &node_with_sandbox(owners), &goal_with(pods.clone()));
        assert_eq!(pod_hook(&plan), expected, "{owners:?} {pods:?}");
    }
}

#[test]
fn a_pod_that_cannot_be_checked_is_left_to_the_fallback_rule() {
    let foreign = Some(Filters { has_foreign: true, ..Filters::default() });
    let [plain, mut gvisor, mut kata] = [(); 3].map(|()| node_with_sandbox(&["shop/client"]));
    gvisor.sandboxes[0].addresses.clear();
    kata.sandboxes[0].interfaces[0].filters = foreign;
    let admin = Pod { controls_network: true, ..pod("shop/client", &["10.1.0.5"]) };
    let of_runtime = Pod { has_runtime_class: true, ..pod("shop/client", &["10.1.0.5"]) };
    for (node, goal, why) in [
        (&plain, goal(), None),
        (&plain, goal_with([admin]), Some(NoCheck::ControlsNetwork)),
        (&gvisor, goal(), Some(NoCheck::OwnStack)),
        (&kata, goal_with([of_runtime]), Some(NoCheck::OwnStack)),
        (&kata, goal(), None),
        (&node("sfc"), goal(), Some(NoCheck::NoNamespace)),
    ] {
        let hook_for = |goal: &HookGoal| pod_hook(&plan(&mut planner(&[], true), node, goal));
        assert_eq!(hook_for(&goal), Some((AttachPoint::Veth, why)));
        let needs_permit = HookGoal { needs_permit: ["shop/client".to_owned()].into(), ..goal };
        assert_eq!(hook_for(&needs_permit).is_some(), why.is_none(), "{why:?}");
    }
}

#[test]
fn the_hook_goes_inside_a_pod_that_has_no_veth_or_one_that_cannot_be_hooked() {
    let [mut macvlan, mut filtered] = [(); 2].map(|()| node_with_sandbox(&[]));
    macvlan.interfaces.pop();
    macvlan.sandboxes[0].interfaces[0].outer_index = Some(2);
    filtered.interfaces[1].filters = Some(Filters { has_foreign: true, ..Filters::default() });
    for (node, has_tcx, expected) in [
        (&macvlan, true, AttachPoint::Inside),
        (&filtered, false, AttachPoint::Inside),
        (&filtered, true, AttachPoint::Veth),
    ] {
        let plan = plan(&mut planner(&[], has_tcx), node, &goal());
        assert_eq!(pod_hook(&plan), Some((expected, None)));
        assert_eq!(plan.hooks[0].link & INSIDE_POD != 0, expected == AttachPoint::Inside);
    }
}

#[test]
fn without_a_cgroup_a_new_sandbox_gets_its_pod_once_no_new_pod_can_be_behind_it() {
    let starting = Pod { awaits_address: true, ..pod("shop/new", &[]) };
    let both = goal_with([pod("shop/client", &["10.1.0.5"]), starting]);
    for (goal, wait) in [(goal(), 10), (both, 60)] {
        let (mut planner, mut node, start) = (planner(&[], true), node("sfc"), Instant::now());
        assert!(pod_hook(&plan_at(&mut planner, &node, &goal, start)).is_some());
        node.interfaces[1].index = 7;
        let is_hooked = [0, wait - 1, wait].map(|seconds| {
            let now = start + Duration::from_secs(seconds);
            pod_hook(&plan_at(&mut planner, &node, &goal, now)).is_some()
        });
        assert_eq!(is_hooked, [false, false, true]);
    }
}
