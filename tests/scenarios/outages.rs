//! Each outage makes its own assertions. `cargo xtask bench` prints the figures.

use reflex_lab::outages;

#[test]
fn a_backend_dies_but_stays_listed() {
    outages::dead_backend::run();
}

#[test]
fn a_pod_floods_a_zone_that_never_answers() {
    outages::overload::run();
}

#[test]
fn the_upstream_forwards_back() {
    outages::forwarding_loop::run();
}

#[test]
fn there_is_no_api_server_at_the_start() {
    outages::no_api_server::run();
}

#[test]
fn two_of_three_control_plane_hosts_stop() {
    outages::control_plane::run();
}
