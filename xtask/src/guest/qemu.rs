//! QEMU, unpacked into `target`.

use std::path::PathBuf;

use anyhow::Result;

use super::backports;
use crate::{shell, tools};

/// These come from the backports, because Debian 12 has QEMU 7.2. Before 8.1, one emulated CPU can
/// go on running code that another has overwritten. Linux patches itself whenever a netfilter hook
/// or a tc filter is first used, and then panics with `Oops: int3`.
const PACKAGES: [&str; 4] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
/// Software emulation works on every machine, and a guest has only the devices that it is given.
const OPTIONS: &str = "-accel tcg -cpu max -nodefaults -display none -no-reboot";

/// Returns a script that runs QEMU with the options that all guests share.
pub fn launcher() -> Result<PathBuf> {
    let folder = shell::target().join("qemu-backport");
    let script = folder.join("launch");
    if !script.exists() {
        tools::prepare_download("QEMU", &folder)?;
        backports::unpack(&PACKAGES, &folder)?;
    }
    let root = folder.display();
    let libraries = format!("{root}/usr/lib/x86_64-linux-gnu");
    let text = format!(
        "#!/bin/sh\n\
         export QEMU_MODULE_DIR='{libraries}/qemu' \
         LD_LIBRARY_PATH='{libraries}:{root}/lib/x86_64-linux-gnu'\n\
         exec '{root}/usr/bin/qemu-system-x86_64' \
         -L '{root}/usr/share/qemu' -L '{root}/usr/share/seabios' {OPTIONS} \"$@\"\n"
    );
    shell::write_script(&script, &text)?;
    Ok(script)
}
