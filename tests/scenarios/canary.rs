//! The Node's label that sets the mode, and the mode after a restart.

use std::{
    sync::{Arc, RwLock},
    thread,
};

use reflex_lab::{
    agent::Agent,
    api_front::{Action, ApiFront},
    client::{Client, shop_fqdn},
    cluster::{Cluster, WEB},
    eventually, millis, node, objects,
};
use serde_json::{Value, json};

fn node_with(name: &str, mode: Option<&str>) -> Value {
    let labels = mode.map_or(json!({}), |mode| json!({"reflex.dns/mode": mode}));
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
}

fn switch(mode: &str) -> Value {
    objects::config_map("kube-system/reflex", json!({"mode": mode}))
}

/// Waits until the agent reports the mode, and treats a lookup accordingly.
#[track_caller]
fn await_mode(cluster: &Cluster, agent: &Agent, mode: &str) {
    agent.await_metric("mode", &[mode], 1);
    let (client, web) = (Client::new(&cluster.pod), shop_fqdn("web"));
    match mode {
        "serve" => agent.await_lookup(&["answer"], &client, &web, WEB),
        "observe" => agent.await_lookup(&["observed_hit"], &client, &web, WEB),
        _ => {
            _ = eventually("no hook counts a lookup", || {
                agent.lookup_and_count(&[], &client, &web) == (WEB.to_owned(), 0)
            })
        }
    }
}

#[test]
fn the_label_overrides_the_flag_and_the_config_map_overrides_both() {
    let cluster = Cluster::start("");
    let label = |mode| cluster.api.apply(&node_with(node::NAME, mode));
    cluster.api.apply(&node_with("node-2", Some("off")));
    let mut agent = cluster.start_agent("--mode observe --listen 127.0.0.1:1053");
    await_mode(&cluster, &agent, "observe");
    for (value, mode) in [
        (Some("serve"), "serve"),
        (Some("off"), "off"),
        (Some(""), "observe"),
        (Some("Serve"), "serve"),
        (Some("sevre"), "observe"),
        (Some("false"), "off"),
        (None, "observe"),
        (Some("serve"), "serve"),
    ] {
        label(value);
        await_mode(&cluster, &agent, mode);
        // Under `onlyDns`, this keeps the agent a working endpoint of the Service.
        let listener = Client::connect(&cluster.node, ([127, 0, 0, 1], 1053));
        assert_eq!(listener.lookup(&shop_fqdn("web")), WEB);
        assert_eq!(agent.http_status("/readyz"), Some(200));
    }
    agent.await_log("the label reflex.dns/mode of the Node node-1: the mode \"sevre\" is unknown");
    cluster.api.apply(&switch("off"));
    await_mode(&cluster, &agent, "off");
    cluster.api.delete(&switch("off"));
    await_mode(&cluster, &agent, "serve");

    // The first chart's rules did not cover Nodes. The last label that was read still holds the
    // node back, until the ConfigMap overrides it.
    label(Some("off"));
    await_mode(&cluster, &agent, "off");
    agent.stop();
    cluster.api.revoke_permission("nodes");
    let agent = cluster.start_agent("");
    await_mode(&cluster, &agent, "off");
    cluster.api.apply(&switch("serve"));
    await_mode(&cluster, &agent, "serve");
    let status = reflex_lab::agent::run_command(&cluster.node, "status --json").expect_success();
    assert_eq!(serde_json::from_str::<Value>(&status).unwrap()["forbidden"], json!(["nodes"]));
    agent.await_log("a change to the label reflex.dns/mode is not seen");

    // Nothing that may not be read any more makes a node serve.
    agent.terminate();
    cluster.api.revoke_permission("reflex");
    await_mode(&cluster, &cluster.start_agent(""), "off");
}

/// The line that the zone is stale comes later, and tells of the effect and not the cause.
#[track_caller]
fn assert_one_warning(agent: &Agent, cause: &str) {
    let log = agent.log();
    let is_warning = |line: &&str| !line.contains(" INFO ") && !line.contains("the zone is stale");
    let warnings = Vec::from_iter(log.lines().filter(is_warning));
    let is_clear = |line: &str| line.contains(cause) && line.contains("Check ");
    assert!(matches!(warnings[..], [line] if is_clear(line)), "{log}");
}

#[test]
fn after_a_restart_pods_pass_until_the_mode_is_read_or_an_outage_is_logged_once() {
    let mut cluster = Cluster::start("");
    let (client, web) = (Client::new(&cluster.pod), shop_fqdn("web"));
    let (gate, server) = (Arc::new(RwLock::new(())), cluster.api.address());
    let services_gate = Arc::new(RwLock::new(()));
    let (waited_for, services_wait_for) = (gate.clone(), services_gate.clone());
    let front = ApiFront::start(&cluster.node, &cluster.node, move |request| {
        if request.path.contains("/v1/services") {
            drop(services_wait_for.read());
        }
        if request.path.contains("/nodes") || request.path.contains("%3Dreflex") {
            drop(waited_for.read());
        }
        Action::Forward(server)
    });
    let launch = |flags: &str| {
        let flags = format!("--kubeconfig {} {flags}", front.kubeconfig.display());
        Agent::launch(&cluster.node, &flags).wait_until_ok("/healthz")
    };
    let save_snapshot = || {
        cluster.api.apply_all(&[node_with(node::NAME, Some("serve")), switch("")]);
        let agent = cluster.start_agent("--mode off");
        await_mode(&cluster, &agent, "serve");
        agent.terminate();
    };

    // With no snapshot, backends that have yet to be listed are no reason to stop waiting.
    let (closed, services_closed) = (gate.write().unwrap(), services_gate.write().unwrap());
    let agent = launch("");
    thread::sleep(millis(1200));
    drop(services_closed);
    agent.await_zone("live");
    assert!(!agent.log().contains("has not been read within"), "{}", agent.log());
    drop(closed);
    agent.terminate();

    for turned_off in [node_with(node::NAME, Some("off")), switch("off")] {
        save_snapshot();
        cluster.api.apply(&turned_off);
        let closed = gate.write().unwrap();
        let mut agent = launch("");
        agent.await_zone("live");
        for _ in 0..30 {
            assert_eq!(client.lookup(&web), WEB);
            thread::sleep(millis(50));
        }
        drop(closed);
        agent.await_route("/readyz");
        await_mode(&cluster, &agent, "off");
        assert_eq!(agent.queries(&["answer"]) + agent.queries(&["punt"]), 0);
        agent.terminate();
    }

    // This name has no ordinary path, so it cannot wait for a slow server.
    save_snapshot();
    let closed = gate.write().unwrap();
    let agent = launch("--nxdomain blocked.example");
    eventually("the zone is denied", || client.lookup("a.blocked.example") == "NXDOMAIN");
    agent.await_log("has not been read within 1s");
    drop(closed);
    let agent = agent.wait_until_ok("/readyz");

    // The front now fails each kind's requests, as a load balancer would.
    cluster.api.stop(0);
    agent.await_log("keeps trying");
    thread::sleep(millis(3000));
    assert_one_warning(&agent, "status 502");
    agent.terminate();

    let agent = Agent::launch(&cluster.node, &cluster.agent_flags("--mode off"));
    let agent = agent.wait_until_ok("/healthz");
    eventually("the snapshot's label holds", || {
        client.lookup("www.example");
        agent.queries(&["punt"]) > 0
    });
    assert!(!agent.log().contains("has not been read within"), "{}", agent.log());
    assert_one_warning(&agent, "Connection refused");
    cluster.api.launch(0);
    agent.await_log("after an outage of");
}
