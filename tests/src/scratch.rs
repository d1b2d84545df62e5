//! Temporary folders in a private tmpfs.

use std::{
    cell::OnceCell,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

const SCRATCH: &str = "/dev/shm";
const NOTHING: Option<&str> = None;

/// Creates a folder that only this thread, and what it starts, can see.
///
/// The first call also moves the thread into new mount and network namespaces, so that nothing it
/// does afterwards can reach the machine's own network.
pub fn create_scratch_folder() -> PathBuf {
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
