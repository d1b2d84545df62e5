//! The steps. Each installs the release that it needs, so any can run alone.

mod chart;
mod clients;
mod commands;
mod faults;
mod kube_proxy;
mod manual;
mod plugin;
mod pods;

use crate::cluster::Cluster;

pub type Step = (&'static str, fn(&Cluster));

/// In an order that restarts the agent seldom.
pub const ALL: [Step; 23] = [
    ("observe-then-serve", chart::observe_then_serve),
    ("commands", commands::each_runs_under_kubectl_exec),
    ("plugin", plugin::each_command_and_the_label),
    ("manual", manual::each_kubectl_command_succeeds),
    ("init-container", pods::first_lookup_of_an_init_container),
    ("slow-post-start", pods::first_lookup_before_a_slow_post_start_ends),
    ("job", pods::only_lookup_of_a_job),
    ("stateful-set", pods::names_follow_a_stateful_set),
    ("sandbox-restart", pods::served_again_after_a_sandbox_restart),
    ("deleted-pod", pods::nothing_of_a_deleted_pod_lingers),
    ("tcp", clients::a_pod_asks_over_tcp),
    ("search-shortcut", clients::a_pod_is_annotated_for_the_search_shortcut),
    ("host-network", clients::a_host_network_pod_asks),
    ("firewall", faults::a_rule_on_the_node_denies_one_pod),
    ("frozen-coredns", faults::coredns_freezes),
    ("virtual-nodes", chart::not_scheduled_on_virtual_nodes),
    ("nftables", |cluster| kube_proxy::serves_under(cluster, kube_proxy::NFTABLES)),
    ("ipvs", |cluster| kube_proxy::serves_under(cluster, kube_proxy::IPVS)),
    ("iptables", |cluster| kube_proxy::serves_under(cluster, kube_proxy::IPTABLES)),
    ("query-log", chart::query_log_on_stdout_and_in_a_file),
    ("four-capabilities", chart::four_capabilities_under_seccomp),
    ("six-capabilities", chart::six_capabilities_under_seccomp),
    ("upgrade-rollback-uninstall", chart::upgrade_rollback_and_uninstall_under_load),
];
