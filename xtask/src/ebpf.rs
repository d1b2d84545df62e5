//! Builds the committed eBPF objects, and records which sources they came from.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::{btf, shell, tools};

const TARGET: &str = "bpfel-unknown-none";
const LLVM: &str = "/usr/lib/llvm-22";
const LINKER: &str = "bpf-linker@0.13.0";
const DIGEST: &str = "dns-agent/kernel/bpf/sources.sha256";
const SOURCES: &[&str] = &["dns-common/src", "dns-ebpf/Cargo.toml", "dns-ebpf/src"];
const FLAGS: &[&str] = &[
    // Nothing in the datapath depends on the architecture, but aya-ebpf wants one named.
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Cdebuginfo=2",
    "-Ctarget-cpu=v3",
    "-Clink-arg=--btf",
    // Without this, each unaligned word is read a byte at a time.
    "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
];

pub fn build() -> Result<()> {
    install_rust_src()?;
    install_linker()?;
    shell::run(&mut cargo_for_bpf("build")?)?;
    let mut datapath = strip_object("reflex")?;
    btf::mark_i8_as_char(&mut datapath)?;
    let root = shell::workspace();
    fs::write(root.join("dns-agent/kernel/bpf/reflex.o"), datapath)?;
    for program in ["foreign", "reflector"] {
        fs::write(root.join(format!("tests/bpf/{program}.o")), strip_object(program)?)?;
    }
    Ok(fs::write(root.join(DIGEST), hash_sources()?)?)
}

pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(shell::workspace().join(DIGEST))? == hash_sources()?,
        "the eBPF objects are older than their sources: run `cargo xtask build-ebpf` and commit \
         them"
    );
    Ok(())
}

pub fn lint() -> Result<()> {
    install_rust_src()?;
    shell::run(cargo_for_bpf("clippy")?.args(["--", "-D", "warnings"]))
}

fn cargo_for_bpf(action: &str) -> Result<Command> {
    let mut flags = Vec::from_iter(FLAGS.iter().map(ToString::to_string));
    // BTF names the source of each line. Keep the builder's folders out of it.
    let mut folders = vec![(shell::workspace().to_owned(), "reflex"), (shell::sysroot()?, "rust")];
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).unwrap_or_default();
    for registry in fs::read_dir(home.join("registry/src")).into_iter().flatten() {
        folders.push((registry?.path(), "crates"));
    }
    for (folder, alias) in folders {
        flags.push(format!("--remap-path-prefix={}={alias}", folder.display()));
    }
    let mut command = shell::cargo();
    // The BPF target has no prebuilt `core`. This lets a stable compiler build it.
    command.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    command.args([action, "--locked", "-Zbuild-std=core", "--target", TARGET, "--profile", "bpf"]);
    command.args(["--package", "dns-ebpf", "--features", "bpf"]);
    Ok(command)
}

/// A built object without its DWARF, which is most of its size and of no use to the kernel.
fn strip_object(program: &str) -> Result<Vec<u8>> {
    let built = shell::target().join(TARGET).join("bpf").join(program);
    let mut objcopy = Command::new(Path::new(LLVM).join("bin/llvm-objcopy"));
    if shell::is_installed("llvm-objcopy") {
        objcopy = Command::new("llvm-objcopy");
    }
    shell::run(objcopy.arg("--strip-debug").arg(&built).arg(built.with_extension("o")))?;
    Ok(fs::read(built.with_extension("o"))?)
}

fn install_rust_src() -> Result<()> {
    if shell::sysroot()?.join("lib/rustlib/src/rust/library").exists() {
        return Ok(());
    }
    tools::confirm("add the rust-src component with rustup")?;
    shell::run(Command::new("rustup").args(["component", "add", "rust-src"]))
}

fn install_linker() -> Result<()> {
    let has_linker = shell::is_installed("bpf-linker");
    let has_llvm = Path::new(LLVM).join("include").exists();
    if !(has_llvm || has_linker && shell::is_installed("llvm-objcopy")) {
        tools::install_from_debian(&["llvm-22-dev"])?;
    }
    if has_linker {
        return Ok(());
    }
    tools::confirm(&format!("install {LINKER} with cargo"))?;
    let path = format!("{LLVM}/bin:{}", shell::search_path().display());
    let install = ["install", LINKER, "--locked", "--no-default-features", "--features=llvm-22"];
    shell::run(shell::cargo().env("LLVM_PREFIX", LLVM).env("PATH", path).args(install))
}

fn hash_sources() -> Result<String> {
    let mut hash = Sha256::new_with_prefix(FLAGS.join(" "));
    let mut pending = Vec::from_iter(SOURCES.iter().map(PathBuf::from));
    while let Some(relative) = pending.pop() {
        let path = shell::workspace().join(&relative);
        if path.is_dir() {
            for entry in fs::read_dir(path)? {
                pending.push(relative.join(entry?.file_name()));
            }
            pending.sort();
        } else if path.extension().is_some_and(|kind| kind == "rs" || kind == "toml") {
            hash.update(relative.as_os_str().as_encoded_bytes());
            hash.update(fs::read_to_string(path)?.replace("\r\n", "\n"));
        }
    }
    Ok(format!("{:x}\n", hash.finalize()))
}

#[test]
fn the_committed_objects_match_their_sources() {
    check().unwrap();
}

#[test]
fn the_datapath_needs_nothing_newer_than_linux_5_15() {
    use object::{Object, ObjectSection, SectionKind};
    const LAST_HELPER: i32 = 175;
    let bytes = fs::read(shell::workspace().join("dns-agent/kernel/bpf/reflex.o")).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let mut helpers = Vec::new();
    for &[opcode, registers, low, high, a, b, c, d] in
        code.flat_map(|section| section.data().unwrap().as_chunks::<8>().0)
    {
        let class = opcode & 7;
        let has_offset = [low, high] != [0, 0];
        // Signed loads, moves and division, `bswap` and long jumps came with Linux 6.6.
        let is_version_4 = matches!(class, 4 | 7) && has_offset
            || class == 1 && opcode >> 5 == 4
            || [0xd7, 0x06].contains(&opcode);
        let calls_the_kernel = opcode == 0x85 && registers == 0x20;
        assert!(!is_version_4 && !calls_the_kernel, "opcode {opcode:#x}");
        helpers
            .extend((opcode == 0x85 && registers == 0).then_some(i32::from_le_bytes([a, b, c, d])));
    }
    assert!(helpers.iter().max().is_some_and(|&newest| newest <= LAST_HELPER), "{helpers:?}");
}
