//! Installs the agent as a user would, from a repository and from its packages.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::Result;

use crate::shell;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The workspace's dev profile. A published package has none, so without this its dependencies
/// would be built again.
const PROFILE: [&str; 3] = [
    "--config=profile.dev.opt-level=1",
    "--config=profile.dev.debug='line-tables-only'",
    "--config=profile.dev.package.'*'.debug=false",
];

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
        shell::run(cargo.args(PROFILE).arg("--target-dir").arg(shell::target()))?;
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
        let package = "package --locked --no-verify --allow-dirty -p dns-common -p dns-agent";
        shell::run(shell::cargo().args(package.split(' ')))?;
        let unpack = |name| {
            let archive = shell::target().join(format!("package/{name}-{VERSION}.crate"));
            shell::run(Command::new("tar").arg("-xzmf").arg(archive).current_dir(&self.0))?;
            anyhow::Ok(self.0.join(format!("{name}-{VERSION}")))
        };
        let common = unpack("dns-common")?;
        let agent = unpack("dns-agent")?;
        // No registry has `dns-common`, so the agent's package is pointed at the other one.
        let patch = format!("--config=patch.crates-io.dns-common.path='{}'", common.display());
        update_lockfile(&agent, &patch)?;
        self.install("from-packages", &["--path", &agent.to_string_lossy(), &patch])
    }
}

fn update_lockfile(package: &Path, patch: &str) -> Result<()> {
    shell::run(shell::cargo().current_dir(package).args(["update", "-q", "dns-common", patch]))
}
