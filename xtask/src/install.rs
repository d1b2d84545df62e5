//! Installs the agent as a user would, from a repository and from its packages.

use std::{
    env, fs,
    path::PathBuf,
    process::{self, Command},
};

use anyhow::Result;

use crate::shell;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The packages that `dns-agent` depends on and that no registry has.
const PARTS: [&str; 4] = ["dns-common", "reflex-cluster", "reflex-core", "reflex-kernel"];

/// A folder outside the checkout, which is removed when this is dropped.
pub struct InstallFolder(PathBuf);

impl Drop for InstallFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl InstallFolder {
    pub fn new() -> Result<Self> {
        let path = env::temp_dir().join(format!("reflex-install-{}", process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    fn install(&self, root: &str, source: &[&str]) -> Result<PathBuf> {
        let mut cargo = shell::cargo();
        cargo
            .current_dir(&self.0)
            .args(["install", "--locked", "--debug", "--root", root])
            .args(source);
        // With the workspace's dev profile, the dependencies are not built again.
        cargo.arg("--config").arg(shell::workspace().join(".cargo/config.toml"));
        shell::run(cargo.arg("--target-dir").arg(shell::target()))?;
        Ok(self.0.join(root).join("bin/dns-agent"))
    }

    /// Installs from a temporary git repository that holds the working tree, including uncommitted
    /// changes.
    pub fn install_from_git(&self) -> Result<PathBuf> {
        let repository = shell::target().join("install.git");
        let git = |words: &str| {
            let mut git = Command::new("git");
            git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", shell::workspace());
            git.args(["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]);
            shell::run(git.current_dir(shell::workspace()).args(words.split(' ')))
        };
        ["init -q -b main", "add -A", "commit -q --allow-empty -m test"]
            .into_iter()
            .try_for_each(git)?;
        self.install(
            "from-git",
            &["--git", &format!("file://{}", repository.display()), "dns-agent"],
        )
    }

    pub fn install_from_packages(&self) -> Result<PathBuf> {
        let mut cargo = shell::cargo();
        cargo.args(["package", "--locked", "--no-verify", "--allow-dirty", "--package=dns-agent"]);
        shell::run(cargo.args(PARTS.map(|name| format!("--package={name}"))))?;
        let unpack = |name| {
            let archive = shell::target().join(format!("package/{name}-{VERSION}.crate"));
            shell::run(Command::new("tar").arg("-xzmf").arg(archive).current_dir(&self.0))?;
            anyhow::Ok(self.0.join(format!("{name}-{VERSION}")))
        };
        let agent = unpack("dns-agent")?;
        let mut patch = String::from("[patch.crates-io]\n");
        for name in PARTS {
            patch += &format!("{name}.path = '{}'\n", unpack(name)?.display());
        }
        let patch_file = self.0.join("patch.toml");
        fs::write(&patch_file, patch)?;
        let patch = format!("--config={}", patch_file.display());
        // The package's lock file still says that the parts come from the registry.
        shell::run(shell::cargo().current_dir(&agent).args(["update", "-q", &patch]).args(PARTS))?;
        self.install("from-packages", &["--path", &agent.to_string_lossy(), &patch])
    }
}
