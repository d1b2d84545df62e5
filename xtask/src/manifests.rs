//! Writes the plain manifests from the Helm chart.

use std::fs;

use anyhow::{Result, ensure};

use crate::{shell, tools};

const HEAD: &str =
    "# Written from deploy/chart by `cargo xtask manifests`. Edit the chart, not this.\n";
const FILES: [(&str, &[&str]); 2] =
    [("deploy/reflex.yaml", &[]), ("deploy/rbac.yaml", &["--show-only", "templates/rbac.yaml"])];

fn render(options: &[&str]) -> Result<String> {
    let template = ["template", "reflex", "deploy/chart", "--namespace", "kube-system"];
    let text = shell::capture_output(shell::tool("helm").args(template).args(options))?;
    // Drop blank lines and source comments, because they differ between versions of Helm.
    let lines =
        text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:"));
    Ok(lines.fold(HEAD.to_owned(), |text, line| text + line + "\n"))
}

pub fn write() -> Result<()> {
    tools::install(tools::HELM)?;
    FILES.iter().try_for_each(|(file, options)| {
        Ok(fs::write(shell::workspace().join(file), render(options)?)?)
    })
}

pub fn check() -> Result<()> {
    tools::install(tools::HELM)?;
    for (file, options) in FILES {
        ensure!(
            fs::read_to_string(shell::workspace().join(file))?.lines().eq(render(options)?.lines()),
            "{file} differs from the chart: run `cargo xtask manifests` and commit it"
        );
    }
    Ok(())
}
