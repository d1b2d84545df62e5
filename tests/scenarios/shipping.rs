//! The image, the chart and the plain manifests, against a real API server and `runc`.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use aya::programs::{
    SchedClassifier,
    TcAttachType::{Egress, Ingress},
};
use hickory_proto::rr::RecordType::A;
use reflex_lab::{
    agent::CommandOutput,
    api::RBAC,
    client::{Client, ReplyExt, query, shop_fqdn},
    cluster::{Cluster, WEB},
    container::Container,
    eventually, millis,
    namespace::Namespace,
    node::GATEWAY,
    objects,
    scripted::address_of,
};
use serde_json::{Value, json};

use crate::checks::assert_contains;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

fn documents(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).unwrap()
}

/// A cluster with none of Reflex's objects in it.
fn bare_cluster() -> Cluster {
    let cluster = Cluster::start("");
    documents(RBAC).iter().for_each(|object| cluster.api.delete(object));
    cluster
}

/// Runs `kubectl` or `helm` as the cluster's administrator.
fn run_as_admin(cluster: &Cluster, line: &str, input: &str) -> String {
    let home = cluster.node.root.display();
    let kubeconfig = cluster.api.kubeconfig("admin");
    cluster
        .node
        .run_with(&format!("env HOME={home} KUBECONFIG={} {line}", kubeconfig.display()), input)
}

fn helm_install(cluster: &Cluster, namespace: &str, values: Value) {
    let release = format!("reflex {DEPLOY}/chart -n {namespace} -f -");
    let values = values.to_string();
    let rendered = run_as_admin(cluster, &format!("helm template {release}"), &values);
    run_as_admin(cluster, "kubectl apply --dry-run=server --validate=strict -f -", &rendered);
    run_as_admin(cluster, &format!("helm upgrade --install {release}"), &values);
}

#[track_caller]
fn assert_kernel_answers(cluster: &Cluster, container: &Container) {
    let before = container.queries(&["tc", "answer"]);
    assert_eq!(cluster.pod.run(&format!("dig +short +tries=1 {}", shop_fqdn("web"))).trim(), WEB);
    assert_eq!(container.queries(&["tc", "answer"]), before + 1);
}

#[track_caller]
fn assert_uninstalled(cluster: &Cluster) {
    let attached = cluster.node.run("ip -details link") + &cluster.node.run("tc qdisc");
    assert!(!attached.contains("xdp") && !attached.contains("clsact"), "{attached}");
    for (interface, side) in [&cluster.pod.veth, "eth0"]
        .into_iter()
        .flat_map(|interface| [(interface, Ingress), (interface, Egress)])
    {
        let query = || SchedClassifier::query_tcx(interface, side).unwrap().1.len();
        assert_eq!(cluster.node.enter(query), 0, "on {interface}");
    }
    let left = run_as_admin(
        cluster,
        "kubectl get daemonsets,serviceaccounts,clusterroles,clusterrolebindings,flowschemas -A -o name",
        "",
    );
    assert!(!left.contains("reflex"), "{left}");
    assert_eq!(Client::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
}

#[test]
fn the_manifest_installs_an_image_that_upgrades_without_loss_and_leaves_nothing() {
    let cluster = bare_cluster();
    let file = format!("-f {DEPLOY}/reflex.yaml");
    run_as_admin(&cluster, &format!("kubectl apply --validate=strict {file}"), "");
    let start = || Container::start(&cluster.node, &cluster.api, "kube-system");
    let old = start();
    assert_eq!(old.files, ["usr/local/bin/dns-agent"]);
    assert_kernel_answers(&cluster, &old);
    assert!(old.exec("dns-agent status").contains("shop/client"));

    let client = Client::new(&cluster.pod);
    let is_done = AtomicBool::new(false);
    let new = thread::scope(|scope| {
        scope.spawn(|| {
            // The bound only ends a test that has failed.
            for number in (0..100_000).take_while(|_| !is_done.load(Relaxed)) {
                let name = format!("n{number}.example");
                let (answer, took) = client.timed_lookup(&name);
                assert_eq!(answer, address_of(&name).to_string(), "{name}, after {took:?}");
                assert_eq!(client.lookup(&shop_fqdn("web")), WEB);
                thread::sleep(millis(1));
            }
        });
        eventually("the old agent has load", || old.queries(&["punt"]) > 100);
        old.terminate();
        let new = start();
        eventually("the new agent has load", || new.queries(&["punt"]) > 100);
        is_done.store(true, Relaxed);
        new
    });
    assert!(new.log().contains("loaded the snapshot"));

    run_as_admin(&cluster, &format!("kubectl delete {file}"), "");
    new.terminate();
    assert_uninstalled(&cluster);
}

#[test]
fn the_chart_rolls_out_through_observe_mode_with_four_capabilities() {
    let cluster = bare_cluster();
    let flags = json!({"log-format": "json", "max-records": 2_000_000, "serve-backends": true, "nic": ["eth0"],
        "stub-zone": ["a.example=192.0.2.1,192.0.2.2", "b.example=tls://192.0.2.3#dns.example"], "corefile": "kube-system/own"});
    let roots = rcgen::generate_simple_self_signed(["dns.example".into()]).unwrap().cert.pem();
    let install = |mode| {
        let values = json!({"upstreamCa": roots, "mode": mode, "privileged": false, "flags": flags, "monitoring": {"dashboard": true},
            "flowSchema": {"enabled": true, "shares": 7}});
        helm_install(&cluster, "shop", values);
        Container::start(&cluster.node, &cluster.api, "shop")
    };
    let observing = install("observe");
    let flow_control = "kubectl get flowschema/reflex prioritylevelconfiguration/reflex -o yaml";
    assert_contains(
        &run_as_admin(&cluster, flow_control, ""),
        &["serviceAccount: name: reflex namespace: shop", "nominalConcurrencyShares: 7"],
    );
    assert_eq!(Client::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
    assert_eq!([["observed_hit"], ["answer"]].map(|labels| observing.queries(&labels)), [1, 0]);
    observing.terminate();

    let serving = install("serve");
    assert_kernel_answers(&cluster, &serving);
    assert_eq!(serving.metric("map_capacity", &["reflex_records"]), 2_000_000);
    assert_eq!(serving.metric("backend_up", &["a.example."]), 2);
    assert_eq!(serving.metric("backend_up", &["tls://192.0.2.3:853#dns.example"]), 1);
    assert_contains(&serving.exec("dns-agent run --help"), &["REFLEX_UPSTREAM_CA=/etc/reflex/ca-"]);
    assert_contains(&serving.exec("dns-agent dump"), &[WEB]);
    let examined = serving.exec("dns-agent doctor");
    assert_contains(&examined, &["Problems: 0"]);
    assert!(!examined.contains("may not list"), "{examined}");
    assert!(serving.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
    for forbidden in ["list secrets", "list configmaps", "get pods", "create services"] {
        let (verb, resource) = forbidden.split_once(' ').unwrap();
        let right = json!({"verb": verb, "resource": resource});
        assert!(!cluster.api.allows("system:serviceaccount:shop:reflex", right), "{forbidden}");
    }

    run_as_admin(&cluster, "kubectl -n shop create configmap reflex --from-literal mode=off", "");
    serving.await_metric("hooked_interfaces", &[], 0);
    for (command, mode) in [
        ("rollback reflex".to_owned(), "observe"),
        (format!("upgrade reflex {DEPLOY}/chart --reuse-values --set mode=serve"), "serve"),
    ] {
        run_as_admin(&cluster, &format!("helm {command} -n shop"), "");
        let daemon_set = run_as_admin(&cluster, "kubectl -n shop get daemonset reflex -o yaml", "");
        assert_contains(&daemon_set, &[&format!("REFLEX_MODE value: {mode}"), "PERFMON"]);
    }

    run_as_admin(&cluster, "helm uninstall reflex -n shop", "");
    serving.terminate();
    assert_uninstalled(&cluster);
}

/// The pod that the chart makes of these values.
fn render_pod(values: Value) -> Value {
    let line = format!("helm template {DEPLOY}/chart --show-only templates/daemonset.yaml -f -");
    let rendered = Namespace::default().run_with(&line, &values.to_string());
    documents(&rendered)[0]["spec"]["template"]["spec"].take()
}

#[test]
fn the_chart_upgrades_from_the_released_one_with_its_values() {
    let cluster = bare_cluster();
    let helm = |line: &str| run_as_admin(&cluster, &format!("helm -n kube-system {line}"), "");
    let installed_pod = || {
        let set = run_as_admin(&cluster, "kubectl -n kube-system get ds reflex -o json", "");
        documents(&set)[0]["spec"]["template"]["spec"].take()
    };
    for privileged in [false, true] {
        let values = format!("--set privileged={privileged},flags.serve-backends=true");
        helm(&format!("upgrade --install reflex {DEPLOY}/../tests/cases/released-chart {values}"));
        assert_eq!(installed_pod()["affinity"], Value::Null);
        helm(&format!("upgrade reflex {DEPLOY}/chart --reuse-values"));
        let (upgraded, fresh) = (installed_pod(), render_pod(json!({"privileged": privileged})));
        for part in
            ["/affinity", "/volumes", "/containers/0/volumeMounts", "/containers/0/securityContext"]
        {
            assert_eq!(upgraded.pointer(part).unwrap(), fresh.pointer(part).unwrap(), "{part}");
        }
        assert_contains(&upgraded.to_string(), &["REFLEX_SERVE_BACKENDS"]);
    }
    for (group, resource) in [
        ("projectcalico.org", "networkpolicies"),
        ("projectcalico.org", "globalnetworkpolicies"),
        ("crd.projectcalico.org", "globalnetworksets"),
        ("vpcresources.k8s.aws", "securitygrouppolicies"),
    ] {
        let right = json!({"verb": "watch", "group": group, "resource": resource});
        eventually(&format!("the agent may watch {resource}"), || {
            cluster.api.allows("system:serviceaccount:kube-system:reflex", right.clone())
        });
    }
    let container = Container::start(&cluster.node, &cluster.api, "kube-system");
    assert_kernel_answers(&cluster, &container);
}

#[test]
fn the_chart_mounts_the_nodes_namespaces_only_where_the_agent_can_enter_them() {
    let with_sys_admin = json!({"capabilities": {"add": ["SYS_ADMIN"]}});
    for (mut values, is_mounted) in [
        (json!({}), true),
        (json!({"privileged": false}), false),
        (json!({"privileged": false, "securityContext": with_sys_admin}), true),
        (json!({"securityContext": {"privileged": false}}), false),
    ] {
        values["netnsDir"] = "/run/own".into();
        let pod = render_pod(values.clone()).to_string();
        for part in ["/run/own", "HostToContainer", r#""/proc""#, "REFLEX_PROC_DIR"] {
            assert_eq!(pod.contains(part), is_mounted, "{part} with {values}");
        }
    }
}

#[test]
fn the_chart_merges_security_contexts_over_its_own() {
    let pod = render_pod(json!({
        "privileged": false, "seccompProfile": {"type": "RuntimeDefault"},
        "podSecurityContext": {"runAsUser": 0},
        "securityContext": {"readOnlyRootFilesystem": false, "capabilities": {"add": ["SYS_ADMIN", "BPF"]}},
    }));
    assert_eq!(
        pod["securityContext"],
        json!({"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}})
    );
    assert_eq!(
        pod["containers"][0]["securityContext"],
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": false,
            "capabilities": {"drop": ["ALL"], "add": ["BPF", "PERFMON", "NET_ADMIN", "NET_RAW", "SYS_ADMIN"]}})
    );
}

#[test]
fn the_chart_adds_to_each_term_of_an_affinity_that_the_node_is_real() {
    let fargate = json!({"key": "eks.amazonaws.com/compute-type", "operator": "NotIn", "values": ["fargate"]});
    let virtual_kubelet =
        json!({"key": "type", "operator": "NotIn", "values": ["virtual-kubelet"]});
    let pool = json!({"key": "pool", "operator": "Exists"});
    let named = json!([{"key": "metadata.name", "operator": "In", "values": ["a"]}]);
    let affinity = |terms: Value| {
        json!({"nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms},
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {"matchFields": named}}],
        }})
    };
    let real = json!([fargate, virtual_kubelet]);
    for (own, wanted) in [
        (json!([]), json!([{"matchExpressions": real}])),
        (
            json!([{"matchExpressions": [pool]}, {"matchFields": named}]),
            json!([{"matchExpressions": [pool, fargate, virtual_kubelet]}, {"matchFields": named, "matchExpressions": real}]),
        ),
    ] {
        assert_eq!(render_pod(json!({"affinity": affinity(own)}))["affinity"], affinity(wanted));
    }
}

#[test]
fn the_chart_runs_as_the_only_dns() {
    const ADDRESS: [u8; 4] = [10, 96, 0, 53];
    let mut cluster = bare_cluster();
    cluster.coredns.clear();
    cluster.node.write("etc/resolv.conf", format!("nameserver {}\n", cluster.upstream.address));
    let values =
        json!({"privileged": false, "onlyDns": {"enabled": true, "clusterIP": "10.96.0.53"}});
    let agent = render_pod(values.clone())["containers"][0].take();
    assert_eq!(agent["lifecycle"]["preStop"]["sleep"]["seconds"], 5);
    helm_install(&cluster, "kube-system", values);
    // What the controller and kube-proxy would make of the Service.
    let mut slice = objects::slice("kube-system/reflex-dns", &[("", GATEWAY)]);
    slice["ports"] = json!([{"name": "dns", "protocol": "UDP", "port": 1053}, {"name": "dns-tcp", "protocol": "TCP", "port": 1053}]);
    cluster.api.apply(&slice);
    let rule = format!("ip daddr 10.96.0.53 tcp dport 53 dnat ip to {GATEWAY}:1053");
    cluster
        .node
        .nft("own", &format!("chain own {{\ntype nat hook prerouting priority -101\n{rule}\n}}"));

    let container = Container::start(&cluster.node, &cluster.api, "kube-system");
    let client = Client::connect(&cluster.pod, (ADDRESS, 53));
    for (name, wanted) in [
        (shop_fqdn("web"), WEB.to_owned()),
        ("a.example".to_owned(), address_of("a.example").to_string()),
    ] {
        assert_eq!(
            [client.lookup(&name), client.exchange_over_tcp(&query(&name, A)).summary()],
            [wanted.as_str(); 2]
        );
    }
    assert_eq!(container.queries(&["answer", "record"]), 1);
    container.terminate();
}

#[test]
fn the_chart_knows_every_flag_and_names_a_bad_value() {
    let workstation = Namespace::default();
    let template = |set: &str| {
        CommandOutput::capture(workstation.command("helm").args([
            "template",
            &format!("{DEPLOY}/chart"),
            "--set",
            set,
        ]))
    };
    for (set, named) in [
        ("mode=fast", "mode"),
        ("flags.upstrem=192.0.2.1", "upstrem"),
        ("image.repo=x", "repo"),
        ("onlyDns.enabled=true", "the kubelet's clusterDNS"),
    ] {
        assert_contains(&template(set).expect_failure(), &[named]);
    }
    assert!(template("mode=false").expect_success().contains(r#"value: "off""#));
    let monitoring =
        documents(&template("monitoring.podMonitor=true,monitoring.alerts=true").expect_success());
    let of_kind = |kind| &monitoring.iter().find(|object| object["kind"] == kind).unwrap()["spec"];
    assert_eq!(
        *of_kind("PrometheusRule"),
        documents(include_str!("../../deploy/chart/alerts.yaml"))[0]
    );
    assert_eq!(of_kind("PodMonitor")["selector"], of_kind("DaemonSet")["selector"]);

    let schema: Value =
        serde_json::from_str(include_str!("../../deploy/chart/values.schema.json")).unwrap();
    let listed = schema["properties"]["flags"]["propertyNames"]["enum"].as_array().unwrap();
    let set_by_the_chart = [
        "config-map",
        "http",
        "kubeconfig",
        "manifests",
        "mode",
        "netns-dir",
        "node-name",
        "proc-dir",
        "state-dir",
    ];
    let run = <dns_agent::cli::RunFlags as clap::Args>::augment_args(clap::Command::default());
    assert_eq!(
        BTreeSet::from_iter(listed.iter().filter_map(Value::as_str).chain(set_by_the_chart)),
        run.get_arguments().filter_map(clap::Arg::get_long).collect()
    );
}
