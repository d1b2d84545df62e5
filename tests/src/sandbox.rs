//! What a container runtime leaves on the node for a pod: a name for its network namespace, and a
//! process in its cgroup.
//!
//! The lab makes no cgroups, so the process is only a folder in what the agent takes for `/proc`.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use crate::namespace::Namespace;

pub struct Sandbox {
    name: PathBuf,
    process: PathBuf,
}

impl Sandbox {
    pub fn new(node: &Namespace, pod: &Namespace) -> Self {
        let number = pod.root.file_name().unwrap();
        let name = node.root.join("run/netns").join(number);
        let process = node.root.join("proc").join(number);
        for link in [name.clone(), process.join("ns/net")] {
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(pod.path(), link).unwrap();
        }
        symlink(&pod.root, process.join("root")).unwrap();
        Self { name, process }
    }

    pub fn add_process(&self, uid: &str) {
        let cgroup = format!("0::/kubepods/besteffort/pod{uid}/pause\n");
        fs::write(self.process.join("cgroup"), cgroup).unwrap();
    }
}

impl Drop for Sandbox {
    /// The links lead to a descriptor, whose number is about to be free for another namespace.
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.name);
        let _ = fs::remove_dir_all(&self.process);
    }
}
