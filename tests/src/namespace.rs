//! A network namespace with its own `/etc/resolv.conf` and `/run`.

use std::{
    ffi::{CString, OsStr},
    fs::{self, File},
    io::Write,
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::{prctl::set_pdeathsig, signal::Signal},
};

use crate::{process, scratch::create_scratch_folder};

const NOTHING: Option<&str> = None;

#[derive(Clone)]
pub struct Namespace {
    file: Arc<File>,
    /// The namespace's files. Programs in it see `etc` overlaid on `/etc`, and `run` in place of
    /// `/run`.
    pub root: PathBuf,
}

impl Default for Namespace {
    fn default() -> Self {
        let root = create_scratch_folder();
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = Self { file: thread::spawn(create).join().unwrap().into(), root };
        namespace.write("run/.keep", "");
        namespace.write("etc/nsswitch.conf", "hosts: dns\n");
        namespace.write("etc/resolv.conf", "nameserver 127.0.0.1\n");
        namespace.sysctl("ipv6/conf/default/accept_dad", "0");
        namespace.ip("link set lo up");
        namespace
    }
}

impl Namespace {
    /// A path by which other programs can open the namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Runs `work` on a thread inside the namespace. Sockets that it opens stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.file, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
    }

    /// A command that runs in the namespace. The program is killed when the thread that starts it
    /// ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let file = self.file.clone();
        let root = self.root.display();
        let layers = CString::new(format!("lowerdir={root}/etc:/etc")).unwrap();
        let run = CString::new(format!("{root}/run")).unwrap();
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| name == "PATH"))
            .stdin(Stdio::null());
        let prepare = move || {
            set_pdeathsig(Signal::SIGKILL)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(Some(c"etc"), c"/etc", Some(c"overlay"), MsFlags::MS_RDONLY, Some(&*layers))?;
            mount(Some(&*run), c"/run", NOTHING, MsFlags::MS_BIND, NOTHING)?;
            // This comes last, so that an agent never finds the machine's `resolv.conf` in a pod.
            Ok(setns(&file, CloneFlags::CLONE_NEWNET)?)
        };
        // SAFETY: the closure only makes system calls. It neither allocates nor locks, so it is
        // safe between fork and exec.
        unsafe { command.pre_exec(prepare) };
        command
    }

    /// Runs a command line that is split at whitespace, asserts that it succeeds, and returns its
    /// standard output.
    pub fn run(&self, line: &str) -> String {
        self.run_with(line, "")
    }

    pub fn run_with(&self, line: &str, input: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().unwrap());
        let mut child = process::spawn(
            command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        );
        let mut stdin = child.stdin.take().unwrap();
        let output = thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output().unwrap()
        });
        let [out, errors] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(output.status.success(), "`{line}` failed: {out}{errors}\n{input}");
        out
    }

    /// Runs `ip` commands, one on each line.
    pub fn ip(&self, commands: &str) {
        self.run_with("ip -batch -", &format!("{commands}\n"));
    }

    /// Replaces a table of nftables.
    pub fn nft(&self, table: &str, chains: &str) {
        self.run_with(
            "nft -f -",
            &format!(
                "table inet {table}\ndelete table inet {table}\ntable inet {table} \
                 {{\n{chains}\n}}\n"
            ),
        );
    }
}
