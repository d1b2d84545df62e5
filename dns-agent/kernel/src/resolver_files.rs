//! Reads the `resolv.conf` that each process of a pod sees.
//!
//! The pod controls that path. So no link may lead out of its root, and only a small regular file is
//! ever opened for reading.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2},
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify},
        stat::Mode,
    },
};
use reflex_core::resolv_conf;
use tokio::io::{Interest, unix::AsyncFd};

use crate::namespace;

const MAX_BYTES: u64 = 4096;
/// The most different files in one pod.
const MAX_FILES: usize = 32;

#[derive(Default)]
pub struct ResolverFiles {
    /// By the inode of a network namespace. It lacks any that has a file which cannot be read.
    pub texts: HashMap<u64, Vec<String>>,
    edits: Option<Inotify>,
}

impl ResolverFiles {
    /// This blocks for as long as a pod's file system does.
    pub fn read(proc_dir: &Path, namespaces: &HashSet<u64>) -> Self {
        let edits = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        let mut files = Self { texts: HashMap::new(), edits };
        let (mut seen, mut unreadable) = (HashSet::new(), HashSet::new());
        for process in fs::read_dir(proc_dir).into_iter().flatten().flatten().map(|it| it.path()) {
            let inode = namespace::inode(process.join("ns/net"));
            let Some(inode) =
                inode.filter(|it| namespaces.contains(it) && !unreadable.contains(it))
            else {
                continue;
            };
            if files.add(&process, inode, &mut seen).is_err() {
                files.texts.remove(&inode);
                unreadable.insert(inode);
            }
        }
        files
    }

    /// `seen` has the namespace, device and inode of each file that has been read.
    fn add(
        &mut self,
        process: &Path,
        namespace: u64,
        seen: &mut HashSet<[u64; 3]>,
    ) -> io::Result<()> {
        let located = match locate(process) {
            // The process has ended, or has no search list.
            Err(Errno::ENOENT | Errno::ESRCH) => return Ok(()),
            other => other?,
        };
        let metadata = located.metadata()?;
        if !seen.insert([namespace, metadata.dev(), metadata.ino()]) {
            return Ok(());
        }
        let texts = self.texts.entry(namespace).or_default();
        let path = format!("/proc/self/fd/{}", located.as_raw_fd());
        if let Some(edits) = self.edits.as_ref().filter(|_| metadata.is_file()) {
            let _ = edits.add_watch(&*path, AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB);
        }
        let is_small_file = metadata.is_file() && (1..MAX_BYTES).contains(&metadata.len());
        if !is_small_file || texts.len() == MAX_FILES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // Without this flag, a pod's lease on the file would hold the call up.
        let file = open(&*path, OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty())?;
        texts.push(io::read_to_string(File::from(file).take(MAX_BYTES))?);
        Ok(())
    }

    /// Returns once any of the files has been edited since it was read.
    pub async fn edited(&self) {
        // SAFETY: the descriptor is borrowed for as long as it is registered.
        let register = |fd| unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }.ok();
        match self.edits.as_ref().map(AsFd::as_fd).and_then(register) {
            Some(edits) => _ = edits.readable().await,
            None => std::future::pending().await,
        }
    }
}

/// The descriptor only names the file, so a device or a pipe there is not opened.
fn locate(process: &Path) -> nix::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let root = open(&process.join("root"), flags, Mode::empty())?;
    let inside = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    openat2(root, resolv_conf::PATH, OpenHow::new().flags(flags).resolve(inside)).map(File::from)
}
