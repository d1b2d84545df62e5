//! A server that runs for as long as its handle is held.

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Output, Stdio},
    thread,
    time::Duration,
};

use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{Id, WaitPidFlag, waitid},
    },
    time::clock_getcpuclockid,
    unistd::Pid,
};

use crate::{eventually, scratch::create_scratch_folder, text::contains_whole};

pub fn spawn(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| match (error.kind(), command.get_program().display()) {
        (ErrorKind::NotFound, program) => {
            panic!("{program} is missing: `cargo xtask test` installs it")
        }
        (_, program) => panic!("cannot start {program}: {error}"),
    })
}

pub fn output(command: &mut Command) -> Output {
    spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped())).wait_with_output().unwrap()
}

pub struct Process {
    child: Child,
    name: String,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = create_scratch_folder().join("log");
        let file = File::create(&log).unwrap();
        let child = spawn(command.stdout(file.try_clone().unwrap()).stderr(file));
        Self { child, name: command.get_program().display().to_string(), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), || contains_whole(&self.log(), text));
    }

    pub fn signal(&self, signal: Signal) {
        let id = Pid::from_raw(self.id() as i32);
        kill(id, signal).unwrap();
        if signal == Signal::SIGSTOP {
            // Its other threads run on until the one that takes the signal has stopped them.
            let until = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(id), until).unwrap();
        }
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("{} has ended ({status})", self.name);
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} ends", self.name), || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// A field of `/proc/PID/status`, such as `VmRSS`, in KiB.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// The BPF maps that it holds: for each ID, the bytes that the kernel charges.
    pub fn maps(&self) -> HashMap<u64, u64> {
        let size = |entry: io::Result<fs::DirEntry>| {
            let info = fs::read_to_string(entry.ok()?.path()).ok()?;
            let field = |name| info.split_once(name)?.1.split_whitespace().next()?.parse().ok();
            field("map_id:").zip(field("memlock:"))
        };
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", self.id())).unwrap();
        descriptors.filter_map(size).collect()
    }

    /// The CPU time of all its threads, including those that have ended.
    pub fn cpu_time(&self) -> Duration {
        clock_getcpuclockid(Pid::from_raw(self.id() as i32)).unwrap().now().unwrap().into()
    }

    pub fn thread(&self, name: &str) -> Pid {
        let mut tasks = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        let has_the_name = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        let task = tasks.find(has_the_name).expect("it has a thread of that name");
        Pid::from_raw(task.file_name().to_string_lossy().parse().unwrap())
    }

    /// Gives each of its sockets 32 MiB, which the machine's limit would not let it ask for itself.
    pub fn enlarge_receive_buffers(&self) {
        let owned = |fd: libc::c_long| {
            // SAFETY: each call below returns a new descriptor, which nothing else owns.
            (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
        };
        // SAFETY: the call takes plain numbers.
        let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, self.id(), 0) }).unwrap();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().flatten() {
            let number: RawFd = entry.file_name().to_string_lossy().parse().unwrap();
            // SAFETY: the call takes plain numbers.
            let copy =
                unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) };
            owned(copy).iter().for_each(|copy| _ = setsockopt(copy, RcvBufForce, &(16 << 20)));
        }
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let is_agent = self.name.ends_with("dns-agent");
            let lines = Vec::from_iter(log.lines());
            let shown = &lines[lines.len().saturating_sub(if is_agent { 40 } else { 3 })..];
            eprintln!("--- the end of the log of {}\n{}", self.name, shown.join("\n"));
        }
    }
}
