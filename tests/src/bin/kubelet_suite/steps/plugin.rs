//! `kubectl reflex` through a real `kubectl exec`, and the Node's label.

use reflex_lab::text::contains_whole;

use crate::{
    cluster::{CLIENT, Cluster},
    load::without_failed_lookup,
    wait::wait_until,
    workloads::{WEB, WEB_ADDRESS},
};

pub fn each_command_and_the_label(cluster: &Cluster) {
    cluster.install("");
    cluster.await_served(CLIENT);
    let agent_pod = cluster.agent_pod()["metadata"]["uid"].take();
    let run = |arguments: &str| cluster.api.run(&format!("kubectl reflex {arguments}"));
    let assert_prints = |arguments: &str, parts: &[&str]| {
        let text = run(arguments);
        for part in parts {
            assert!(contains_whole(&text, part), "`{arguments}` prints no {part:?}:\n{text}");
        }
    };
    assert_prints("status", &["guest", "serve on 1 node"]);
    assert_prints("doctor", &["Checked 1 node: 0 with problems"]);
    assert_prints("explain web --pod client", &[WEB, WEB_ADDRESS]);
    for arguments in ["flush", "flush www.example", "flush --zone example --node guest"] {
        assert_prints(arguments, &["dropped on 1 node"]);
    }
    without_failed_lookup(cluster, || {
        assert_prints("top --pod shop/client", &[WEB]);
        assert_prints("trace --pod shop/client --name web.shop --count 2", &["shop/client", WEB]);
        for mode in ["observe", "off"] {
            cluster
                .api
                .run(&format!("kubectl label node guest reflex.dns/mode={mode} --overwrite"));
            let row = wait_until_shown(cluster, &format!("{mode} (label)"));
            cluster.assert_ordinary(CLIENT);
            println!("  {row}");
        }
        cluster.api.run("kubectl label node guest reflex.dns/mode-");
        wait_until_shown(cluster, "serve on 1 node");
        cluster.await_served(CLIENT);
    });
    commands_end_on_the_node_too(cluster);
    assert_eq!(cluster.agent_pod()["metadata"]["uid"], agent_pod, "the agent's pod was replaced");
}

fn commands_end_on_the_node_too(cluster: &Cluster) {
    // `timeout` signals kubectl too, as Ctrl-C would. No name matches, so no write can fail.
    let quiet = "timeout -s INT 10 kubectl reflex trace --pod shop/client --name no-such-name";
    assert!(cluster.api.run_script(&format!("{quiet} | cat")).contains("VERDICT"));
    let in_terminal = "stty rows 40 cols 120; kubectl reflex top --pod shop/client";
    let screen = format!("(sleep 10; printf q) | script -qec '{in_terminal}' /dev/null");
    assert!(cluster.api.run_script(&screen).contains("QUERIES/S"));
    wait_until("no command is left on the node", || {
        !cluster.node.succeeds("grep -qaE '^dns-agent.(trace|top)' /proc/[0-9]*/cmdline")
    });
}

/// Returns the node's row.
fn wait_until_shown(cluster: &Cluster, part: &str) -> String {
    let mut text = String::new();
    wait_until(&format!("status shows {part}"), || {
        text = cluster.api.run("kubectl reflex status");
        text.contains(part)
    });
    text.lines().nth(1).unwrap().to_owned()
}
