//! Runs test binaries on another kernel, with no network and this machine's files read-only.

use std::{
    env,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use super::{
    kernel::{self, Kernel, Series},
    programs, qemu,
};
use crate::shell;

/// What the guest needs to see this machine's files, and what has settings that the lab writes
/// before it uses the module. The kernel loads any other on demand.
const MODULES: &str = "crc32c_generic virtio_pci 9pnet_virtio 9p overlay veth bridge nf_conntrack";
const PASSED: &str = "all tests have passed";
const SECONDS: &str = "900";
/// The console shows only a panic. The check of the timer fails if this machine is busy. Without
/// address randomisation, QEMU can reuse the code that it has translated.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 loglevel=1 panic=-1 no_timer_check mitigations=off norandmaps";

pub struct Binaries<'a> {
    pub agent: &'a Path,
    pub packets: &'a Path,
    pub scenarios: &'a Path,
}

/// The arguments of the two test binaries.
struct Selection {
    packets: String,
    scenarios: String,
    /// A name that the user gives need match in only one of them.
    binaries_to_match: usize,
}

impl Selection {
    /// Only the tests that depend on the kernel's version run unasked, because loading the programs
    /// is slow under emulation.
    fn usual(packets: &str, scenarios: &str) -> Self {
        Self { packets: packets.into(), scenarios: scenarios.into(), binaries_to_match: 2 }
    }

    fn named(arguments: String) -> Self {
        Self { packets: arguments.clone(), scenarios: arguments, binaries_to_match: 1 }
    }
}

pub fn test_old_kernel(binaries: &Binaries, only: &[String]) -> Result<()> {
    let selection = match only {
        [] => Selection::usual("verifier:: each_case mutated each_retry", "netlink::"),
        names => Selection::named(names.join(" ")),
    };
    test(kernel::OLD, binaries, &selection, None)
}

pub fn test_new_kernel(binaries: &Binaries, only: &[String]) -> Result<()> {
    let selection = match only {
        [] => Selection::usual("verifier::", "--ignored new_kernel::"),
        names => Selection::named(format!("--include-ignored {}", names.join(" "))),
    };
    test(kernel::NEW, binaries, &selection, Some(programs::unpack()?))
}

fn boot_commands(
    kernel: &Kernel,
    binaries: &Binaries,
    selection: &Selection,
    more_programs: Option<PathBuf>,
) -> Result<String> {
    let own_path = shell::search_path();
    let path = env::join_paths(more_programs.into_iter().chain(env::split_paths(&own_path)))?;
    let [agent, packets, scenarios] =
        [binaries.agent, binaries.packets, binaries.scenarios].map(Path::display);
    Ok(format!(
        r#"mkdir /host && mount -t 9p -o ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc && mount -t sysfs sys /host/sys && mount -t devtmpfs dev /host/dev
mount -t cgroup2 cgroup /host/sys/fs/cgroup
# ovsdb-server needs to write to /tmp, which may also hold the checkout.
mkdir /new && mount -t tmpfs new /new && mkdir -m 1777 /new/files /new/work
mount -t overlay -o lowerdir=/host/tmp,upperdir=/new/files,workdir=/new/work tmp /host/tmp
mkdir /host/dev/shm && ln -s /proc/self/fd/0 /host/dev/stdin
echo '{}' > /proc/sys/kernel/modprobe
exec switch_root /host /usr/bin/env 'PATH={}' 'LAB_AGENT={agent}' LAB_EMULATED=1 GOGC=400 /bin/sh -c \
    '"{packets}" {} && "{scenarios}" {} && echo {PASSED}; sleep 1; echo b > /proc/sysrq-trigger'
"#,
        kernel.module_loader()?.display(),
        path.display(),
        selection.packets,
        selection.scenarios,
    ))
}

/// Whether this is libtest's summary of a run in which at least one test passed.
fn reports_a_test(line: &str) -> bool {
    line.contains("test result:") && !line.contains(". 0 passed;")
}

/// Prints the lines of the guest's console as they come, and returns them.
fn run_guest(kernel: &Kernel, initramfs: &Path) -> Result<Vec<String>> {
    let mut qemu = shell::tool("timeout");
    qemu.arg(SECONDS).arg(qemu::launcher()?);
    qemu.args(["-smp", "2", "-m", "3072", "-nic", "none", "-serial", "stdio"]);
    qemu.args(["-append", KERNEL_OPTIONS]);
    qemu.arg("-virtfs");
    qemu.arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap");
    qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(initramfs);
    let mut machine = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut console = Vec::new();
    for line in BufReader::new(machine.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        println!("{line}");
        console.push(line);
    }
    machine.wait()?;
    Ok(console)
}

fn test(
    series: Series,
    binaries: &Binaries,
    selection: &Selection,
    more_programs: Option<PathBuf>,
) -> Result<()> {
    let kernel = Kernel::get(series)?;
    let initramfs = kernel.folder.join("initramfs.cpio");
    let commands = boot_commands(&kernel, binaries, selection, more_programs)?;
    kernel.write_initramfs(MODULES, &commands, &initramfs)?;
    let console = run_guest(&kernel, &initramfs)?;
    let has_passed = console.iter().any(|line| line.ends_with(PASSED));
    let matched = console.iter().filter(|line| reports_a_test(line)).count();
    ensure!(has_passed, "the tests failed on Linux {}", series.version);
    ensure!(
        matched >= selection.binaries_to_match,
        "no test matched `{}` among the packets, or `{}` among the scenarios",
        selection.packets,
        selection.scenarios
    );
    Ok(())
}

#[test]
fn a_run_of_no_tests_does_not_count() {
    assert!(reports_a_test("test result: ok. 10 passed; 0 failed; 0 ignored"));
    assert!(!reports_a_test("test result: ok. 0 passed; 0 failed; 3 ignored"));
    assert!(!reports_a_test("test verifier::every_program_leaves_the_verifier_room ... ok"));
}
