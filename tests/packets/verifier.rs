//! What each program costs this kernel's verifier, which gives up at a million instructions.

use std::io::{Write, stderr};

use crate::harness::Harness;

#[test]
fn every_program_leaves_the_verifier_room() {
    let mut harness = Harness::new();
    let system = nix::sys::utsname::uname().unwrap();
    let counts = [
        "reflex_pod",
        "reflex_pod_out",
        "reflex_inside",
        "reflex_inside_in",
        "reflex_node",
        "reflex_node_bare",
        "reflex_node_in",
        "reflex_nic",
        "reflex_nic_tc",
        "reflex_nic_out",
    ]
    .map(|name| {
        let programs = &mut harness.datapath.programs;
        let info = if name == "reflex_nic" {
            programs.xdp().map(|program| program.info())
        } else {
            programs.tc(name).map(|program| program.info())
        };
        let count = info.map(|info| info.unwrap().verified_instruction_count().unwrap());
        let shown = count
            .as_ref()
            .map_or_else(ToString::to_string, |count| format!("{count} instructions to verify"));
        // Write to stderr directly, which libtest does not capture, so that a passing run shows
        // it too.
        writeln!(stderr(), "Linux {}, {name}: {shown}", system.release().display()).unwrap();
        count.unwrap_or(u32::MAX)
    });
    assert!(counts.iter().all(|&count| count < 800_000));
}
