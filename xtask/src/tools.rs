//! Installs the programs that a task needs and the machine lacks.

use std::{
    env, fs,
    io::{self, IsTerminal},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::shell;

pub enum Package {
    Debian(&'static str),
    /// A Debian package that would start a service if it were installed.
    Unpacked(&'static str),
    CondaForge(&'static str),
}

use Package::{CondaForge, Debian, Unpacked};

pub type Tool = (&'static str, Package);

pub const DEMO: &[Tool] = &[("ip", Debian("iproute2")), ("nft", Debian("nftables"))];

pub const LINT: &[Tool] =
    &[("shellcheck", Debian("shellcheck")), ("actionlint", CondaForge("actionlint"))];

/// libFuzzer is built from its C++ source.
pub const FUZZ: &[Tool] = &[("g++", Debian("g++"))];

pub const HELM: &[Tool] = &[("helm", CondaForge("kubernetes-helm"))];

pub const SHIPPING: &[Tool] = &[
    ("kubectl", CondaForge("kubernetes-client=1.34.3")),
    ("prometheus", Unpacked("prometheus")),
    ("promtool", Unpacked("prometheus")),
    ("runc", Debian("runc")),
    ("umoci", Debian("umoci")),
];

pub const LAB: &[Tool] = &[
    ("ip", Debian("iproute2")),
    ("nft", Debian("nftables")),
    ("bpftool", Debian("bpftool")),
    ("conntrack", Debian("conntrack")),
    ("dig", Debian("bind9-dnsutils")),
    ("dnsmasq", Debian("dnsmasq-base")),
    ("ethtool", Debian("ethtool")),
    ("gcc", Debian("gcc")),
    ("musl-gcc", Debian("musl-tools")),
    ("setpriv", Debian("util-linux")),
    ("/usr/lib/cni/ptp", Debian("containernetworking-plugins")),
    ("coredns", CondaForge("coredns")),
    ("etcd", CondaForge("etcd")),
    ("kube-apiserver", CondaForge("kubernetes-server=1.34.3")),
];

/// They build and lint the programs in `tests/clients`.
pub const CLIENT_COMPILERS: &[Tool] =
    &[("go", CondaForge("go-nocgo")), ("javac", Debian("default-jdk-headless"))];

/// Programs with resolvers of their own, and a dnstap reader. Only the scenarios on this machine's kernel run them.
pub const CLIENTS: &[Tool] = &[
    ("dnstap", Debian("golang-github-dnstap-golang-dnstap-cli")),
    ("nginx", Unpacked("nginx-light")),
    ("/usr/include/ares.h", Debian("libc-ares-dev")),
    ("node", Debian("nodejs")),
    ("/usr/lib/python3/dist-packages/dns/resolver.py", Debian("python3-dnspython")),
];

/// The kubelet and kube-proxy are only copied to the guest's disk.
pub const KUBELET: &[Tool] = &[
    ("ip", Debian("iproute2")),
    ("gcc", Debian("gcc")),
    ("mke2fs", Debian("e2fsprogs")),
    ("coredns", CondaForge("coredns")),
    ("etcd", CondaForge("etcd")),
    ("kubectl", CondaForge("kubernetes-client=1.34.3")),
    ("kubelet", CondaForge("kubernetes-server=1.34.3")),
];

pub const PEERS: &[Tool] = &[
    ("dnstap", Debian("golang-github-dnstap-golang-dnstap-cli")),
    ("dnsperf", Debian("dnsperf")),
    ("iperf3", Unpacked("iperf3")),
    ("knotd", Unpacked("knot")),
    ("unbound", Unpacked("unbound")),
];

pub fn install(tools: &[Tool]) -> Result<()> {
    let mut debian = Vec::new();
    let mut conda = Vec::new();
    for (program, origin) in tools.iter().filter(|(program, _)| !shell::is_installed(program)) {
        match origin {
            Debian(package) => debian.push(*package),
            Unpacked(package) => unpack_program(program, package)?,
            CondaForge(package) => conda.push(*package),
        }
    }
    if !debian.is_empty() {
        install_from_debian(&debian)?;
    }
    if !conda.is_empty() {
        install_from_conda_forge(&conda)?;
    }
    Ok(())
}

pub fn install_from_debian(packages: &[&str]) -> Result<()> {
    let list = packages.join(" ");
    ensure!(
        shell::is_installed("apt-get"),
        "install your distribution's equivalent of these Debian packages: {list}"
    );
    confirm(&format!("install {list} with apt-get"))?;
    shell::run(shell::as_root()?.args(["apt-get", "update", "-qq"]))?;
    let install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends"];
    shell::run(shell::as_root()?.arg("DEBIAN_FRONTEND=noninteractive").args(install).args(packages))
}

/// Asks for leave to download Debian's packages, and updates apt's lists.
pub fn prepare_download(what: &str, folder: &Path) -> Result<()> {
    confirm(&format!("download Debian's {what} into {}", folder.display()))?;
    shell::run(shell::as_root()?.args(["apt-get", "update", "-qq"]))
}

/// Unpacks Debian packages without installing them.
pub fn unpack(packages: &[&str], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    shell::run(
        Command::new("apt-get").args(["download", "-qq"]).args(packages).current_dir(folder),
    )?;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|kind| kind == "deb") {
            shell::run(Command::new("dpkg").arg("-x").args([&path, folder]))?;
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Unpacks packages with all their dependencies, for a machine that has nothing.
pub fn unpack_for_empty_system(wanted: &[&str], folder: &Path) -> Result<()> {
    unpack_with_apt_options(&["-o", "Dir::State::status=/dev/null"], wanted, folder)
}

/// Unpacks packages, and those of their dependencies that the machine lacks.
pub fn unpack_with_dependencies(wanted: &[&str], folder: &Path) -> Result<()> {
    unpack_with_apt_options(&[], wanted, folder)
}

/// Unpacks what apt would install with these options.
pub fn unpack_with_apt_options(options: &[&str], wanted: &[&str], folder: &Path) -> Result<()> {
    let simulate = ["install", "--simulate", "--reinstall", "--no-install-recommends"];
    let mut apt = Command::new("apt-get");
    let simulation = shell::capture_output(apt.args(options).args(simulate).args(wanted))?;
    let packages =
        simulation.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    unpack(&Vec::from_iter(options.iter().copied().chain(packages)), folder)
}

/// Puts a script on the search path that runs the program with its own libraries.
fn unpack_program(program: &str, package: &str) -> Result<()> {
    let root = shell::unpacked_programs().with_file_name("root");
    ensure!(shell::is_installed("apt-get"), "install {program}, or put it on PATH");
    prepare_download(package, &root)?;
    unpack_with_dependencies(&[package], &root)?;
    let root = root.display();
    let script = shell::unpacked_programs().join(program);
    let libraries = format!("{root}/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let variables = format!("LD_LIBRARY_PATH='{libraries}' PATH='{root}/usr/bin:{root}/usr/sbin'");
    fs::create_dir_all(shell::unpacked_programs())?;
    shell::write_script(&script, &format!("#!/bin/sh\nexport {variables}\nexec {program} \"$@\"\n"))
}

fn install_from_conda_forge(packages: &[&str]) -> Result<()> {
    let list = packages.join(" ");
    let prefix = shell::conda_prefix();
    let installer =
        ["micromamba", "mamba", "conda"].into_iter().find(|program| shell::is_installed(program));
    let installer = installer.with_context(|| {
        format!("{list} come from conda-forge: install micromamba, or put those programs on PATH")
    })?;
    confirm(&format!("install {list} from conda-forge into {}", prefix.display()))?;
    let action = if prefix.join("conda-meta").exists() { "install" } else { "create" };
    let options = [action, "-y", "-q", "--override-channels", "-c", "conda-forge", "-p"];
    shell::run(Command::new(installer).args(options).arg(prefix).args(packages))
}

/// Asks before changing the machine, except in CI.
pub fn confirm(action: &str) -> Result<()> {
    if env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false") {
        eprintln!("Going to {action}.");
        return Ok(());
    }
    ensure!(
        io::stdin().is_terminal(),
        "need to {action}, and there is no terminal to ask on: set CI=true to allow it"
    );
    eprint!("May I {action}? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let is_yes = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
    ensure!(is_yes, "cannot go on unless you {action}");
    Ok(())
}
