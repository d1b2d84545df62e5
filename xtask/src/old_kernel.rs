//! Runs tests on Debian's 6.1 kernel under QEMU, with no network and this machine's files read-only.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{shell, tools};

const MODULES: &str = "crc32c_generic virtio_pci 9pnet_virtio 9p overlay veth bridge sch_ingress \
                       cls_bpf cls_u32 nf_tables nft_chain_nat nft_nat nft_numgen nft_redir \
                       nft_reject_inet nf_conntrack_netlink udp_diag";
/// Only the tests that depend on the kernel's version, because loading the programs is slow under
/// emulation.
const PACKETS: &str = "verifier:: each_case mutated each_retry";
const SCENARIOS: &str = "netlink::";
const PASSED: &str = "all tests have passed";
const QEMU: &str = "qemu-system-x86_64";
const SECONDS: &str = "900";

fn find_entry(folder: &Path, part_of_name: &str) -> Result<PathBuf> {
    let mut paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    let found = paths.find(|path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().contains(part_of_name))
    });
    found.with_context(|| {
        format!("{} has no {part_of_name}: remove it and try again", folder.display())
    })
}

fn download_packages(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    tools::confirm(&format!(
        "download Debian's kernel, QEMU and busybox into {}",
        folder.display()
    ))?;
    shell::run(shell::as_root()?.args(["apt-get", "update", "-qq"]))?;
    let names = shell::capture_output(Command::new("apt-cache").args([
        "search",
        "--names-only",
        r"^linux-image-6\.1\.0-[0-9]+-amd64$",
    ]))?;
    let newest = names
        .lines()
        .filter_map(|line| line.split(' ').next())
        .max_by_key(|name| (name.len(), *name));
    let kernel = newest.context("apt knows no Linux 6.1: this suite needs Debian 12's packages")?;
    // Installing Debian 12's QEMU would remove a newer `qemu-utils`.
    if !shell::is_installed(QEMU) {
        tools::unpack_with_dependencies("qemu-system-x86", folder)?;
    }
    tools::unpack(&[kernel, "busybox-static"], folder)
}

/// Packs busybox, `init`, and the modules with their dependencies.
fn build_initramfs(folder: &Path, init: &str) -> Result<PathBuf> {
    let busybox = folder.join("bin/busybox");
    let modules = find_entry(&folder.join("lib/modules"), "amd64")?;
    let release = modules.file_name().unwrap_or_default().to_string_lossy();
    shell::run(Command::new(&busybox).args(["depmod", "-b"]).arg(folder).arg(&*release))?;
    let mut files = Vec::from([
        "init".into(),
        "bin/busybox".into(),
        format!("lib/modules/{release}/modules.dep"),
    ]);
    for line in fs::read_to_string(modules.join("modules.dep"))?.lines() {
        let paths = Vec::from_iter(line.split([':', ' ']).filter(|path| !path.is_empty()));
        if MODULES.split_whitespace().any(|name| paths[0].ends_with(&format!("/{name}.ko"))) {
            files.extend(paths.iter().map(|path| format!("lib/modules/{release}/{path}")));
        }
    }
    let with_folders = std::collections::BTreeSet::from_iter(
        files.iter().flat_map(|file| Path::new(file).ancestors()),
    );
    fs::write(
        folder.join("files"),
        String::from_iter(with_folders.iter().skip(1).map(|path| format!("{}\n", path.display()))),
    )?;
    fs::write(folder.join("init"), init)?;
    fs::set_permissions(folder.join("init"), fs::Permissions::from_mode(0o755))?;
    let archive = folder.join("initramfs.cpio");
    let mut cpio = Command::new(busybox);
    cpio.args(["cpio", "-o", "-H", "newc"]).current_dir(folder);
    ensure!(
        cpio.stdin(fs::File::open(folder.join("files"))?)
            .stdout(fs::File::create(&archive)?)
            .status()?
            .success(),
        "cpio failed"
    );
    Ok(archive)
}

pub fn test(agent: &Path, packets: &Path, scenarios: &Path, only: &[String]) -> Result<()> {
    let [of_packets, of_scenarios] = [PACKETS, SCENARIOS]
        .map(|usual| if only.is_empty() { usual.to_owned() } else { only.join(" ") });
    let folder = shell::target().join("old-kernel");
    if !folder.join("bin/busybox").exists() {
        download_packages(&folder)?;
    }
    let [agent, packets, scenarios] = [agent, packets, scenarios].map(Path::display);
    let init = format!(
        r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /proc /host && mount -t proc proc /proc && modprobe -a {MODULES}
mount -t 9p -o ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc && mount -t sysfs sys /host/sys && mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm && ln -s /proc/self/fd/0 /host/dev/stdin
exec switch_root /host /usr/bin/env 'PATH={}' 'LAB_AGENT={agent}' /bin/sh -c \
    '"{packets}" {of_packets} && "{scenarios}" {of_scenarios} && echo {PASSED}; sleep 1'
"#,
        shell::search_path().display()
    );
    let mut qemu = Command::new("timeout");
    qemu.arg(SECONDS);
    if folder.join("usr/bin").join(QEMU).exists() {
        let libraries =
            ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|path| folder.join(path));
        qemu.env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
        qemu.arg(folder.join("usr/bin").join(QEMU)).arg("-L").arg(folder.join("usr/share/seabios"));
    } else {
        qemu.arg(QEMU);
    }
    qemu.args([
        "-accel",
        "tcg",
        "-cpu",
        "max",
        "-smp",
        "2",
        "-m",
        "2048",
        "-nodefaults",
        "-nic",
        "none",
    ]);
    qemu.args([
        "-display",
        "none",
        "-serial",
        "stdio",
        "-no-reboot",
        "-append",
        "console=ttyS0 loglevel=0 panic=-1 mitigations=off",
    ]);
    qemu.args([
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]);
    qemu.arg("-kernel")
        .arg(find_entry(&folder.join("boot"), "vmlinuz")?)
        .arg("-initrd")
        .arg(build_initramfs(&folder, &init)?);
    let mut machine = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut has_passed = false;
    for line in BufReader::new(machine.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line.ends_with(PASSED);
        println!("{line}");
    }
    machine.wait()?;
    ensure!(has_passed, "the tests failed on Linux 6.1");
    Ok(())
}
