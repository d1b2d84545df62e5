//! Programs for the devices that only the guest with Linux 6.12 has.

use std::{fs, path::PathBuf};

use anyhow::Result;

use super::backports;
use crate::{shell, tools};

const PACKAGES: [&str; 4] =
    ["ipvsadm", "openvswitch-common", "openvswitch-switch", "wireguard-tools"];
const PROGRAMS: [&str; 10] = [
    "bin/ip",
    "sbin/ipvsadm",
    "usr/bin/ovs-appctl",
    "usr/bin/ovs-dpctl",
    "usr/bin/ovs-ofctl",
    "usr/bin/ovs-vsctl",
    "usr/bin/ovsdb-tool",
    "usr/bin/wg",
    "usr/lib/openvswitch-switch/ovs-vswitchd",
    "usr/sbin/ovsdb-server",
];

/// Returns a folder for the front of the guest's `PATH`.
pub fn unpack() -> Result<PathBuf> {
    let folder = shell::target().join("guest-programs");
    let [unpacked, scripts] = ["root", "bin"].map(|name| folder.join(name));
    if !PROGRAMS.iter().all(|program| unpacked.join(program).exists()) {
        tools::prepare_download("Open vSwitch, ipvsadm, wg and a newer ip", &folder)?;
        tools::unpack_with_dependencies(&PACKAGES, &unpacked)?;
        // Debian 12's own `ip` knows no netkit.
        backports::unpack(&["iproute2"], &unpacked)?;
    }
    let root = unpacked.display();
    // Each of the lab's namespaces has its own /run, and so its own switch.
    let variables = format!(
        "LD_LIBRARY_PATH='{root}/usr/lib/x86_64-linux-gnu:{root}/lib/x86_64-linux-gnu' \
         OVS_PKGDATADIR='{root}/usr/share/openvswitch' OVS_RUNDIR=/run OVS_DBDIR=/run OVS_LOGDIR=/run"
    );
    fs::create_dir_all(&scripts)?;
    for program in PROGRAMS {
        shell::write_script(
            &scripts.join(program.rsplit('/').next().unwrap_or(program)),
            &format!("#!/bin/sh\nexport {variables}\nexec '{root}/{program}' \"$@\"\n"),
        )?;
    }
    Ok(scripts)
}
