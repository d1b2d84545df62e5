//! A network namespace with its own `/etc/resolv.conf` and `/run`.

use std::{
    cell::OnceCell,
    ffi::{CString, OsStr},
    fs::{self, File},
    io::Write,
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::{prctl::set_pdeathsig, signal::Signal},
};

const SCRATCH: &str = "/dev/shm";
const NOTHING: Option<&str> = None;

/// A new folder that only this thread, and what it starts, can see.
///
/// The first call also takes the thread off the machine's own network for good.
pub fn scratch_folder() -> PathBuf {
    static FOLDERS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static ISOLATED: OnceCell<()> = const { OnceCell::new() });
    ISOLATED.with(|isolated| {
        isolated.get_or_init(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
                .expect("the lab needs root: run it with `cargo xtask`");
            mount(NOTHING, "/", NOTHING, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NOTHING).unwrap();
            mount(Some("lab"), SCRATCH, Some("tmpfs"), MsFlags::empty(), NOTHING).unwrap();
        });
    });
    let folder = Path::new(SCRATCH).join(FOLDERS.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir(&folder).unwrap();
    folder
}

#[derive(Clone)]
pub struct Namespace {
    file: Arc<File>,
    /// Programs here see its `etc` over the machine's, and its `run` in place of the machine's.
    pub root: PathBuf,
}

impl Default for Namespace {
    fn default() -> Self {
        let root = scratch_folder();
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
    /// By which other programs can name it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Sockets that `work` opens stay in the namespace.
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

    /// The program dies with the thread that starts it.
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
            setns(&file, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(Some(c"etc"), c"/etc", Some(c"overlay"), MsFlags::MS_RDONLY, Some(&*layers))?;
            Ok(mount(Some(&*run), c"/run", NOTHING, MsFlags::MS_BIND, NOTHING)?)
        };
        // SAFETY: between fork and exec it makes system calls and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        command
    }

    /// Runs a line of words, which must succeed, and returns what it prints.
    pub fn run(&self, line: &str) -> String {
        self.run_with(line, "")
    }

    pub fn run_with(&self, line: &str, input: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().unwrap());
        let mut child = crate::process::spawn(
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

    /// One `ip` command to a line.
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
