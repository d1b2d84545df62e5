//! Packages from Debian's backports, unpacked without a change to the machine's own sources.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use crate::{shell, tools};

const ARCHIVE: &str =
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian";
const BACKPORTS: &str = "bookworm-backports";

/// Unpacks packages, and those of their dependencies that the machine lacks.
pub fn unpack(packages: &[&str], folder: &Path) -> Result<()> {
    let state = folder.join("apt");
    fs::create_dir_all(state.join("lists/partial"))?;
    let sources = ["bookworm", BACKPORTS].map(|suite| format!("{ARCHIVE} {suite} main\n"));
    fs::write(state.join("sources.list"), sources.concat())?;
    let state = state.display();
    let settings = [
        format!("Dir::Etc::SourceList={state}/sources.list"),
        "Dir::Etc::SourceParts=/dev/null".to_owned(),
        format!("Dir::State::Lists={state}/lists"),
        format!("Dir::Cache={state}"),
    ];
    let mut options = Vec::from_iter(settings.iter().flat_map(|setting| ["-o", setting]));
    shell::run(Command::new("apt-get").args(["update", "-qq"]).args(&options))?;
    options.extend(["--target-release", BACKPORTS]);
    tools::unpack_with_apt_options(&options, packages, folder)
}
