//! Findings, each with its fix.

use std::fmt;

use serde::Serialize;

pub const IF_INTENDED: &str = "Nothing, if that is as intended";
pub const APPLY_RBAC: &str =
    "Apply the chart's RBAC rules, and check that `kubectl get` lists that kind";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Reflex serves less than it could, and does no harm.
    Warning,
    /// It cannot work, or DNS is at risk.
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    level: Level,
    finding: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
}

pub fn first_few(names: &[String]) -> String {
    const SHOWN: usize = 5;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl Report {
    pub fn ok(&mut self, check: &'static str, finding: impl ToString) {
        self.findings.push(Finding {
            check,
            level: Level::Ok,
            finding: finding.to_string(),
            fix: None,
        });
    }

    pub fn warn(&mut self, check: &'static str, finding: impl ToString, fix: &str) {
        self.add(check, Level::Warning, finding, fix);
    }

    pub fn add(&mut self, check: &'static str, level: Level, finding: impl ToString, fix: &str) {
        self.findings.push(Finding {
            check,
            level,
            finding: finding.to_string(),
            fix: Some(fix.to_owned()),
        });
    }

    /// Most of the agent's errors end with a sentence that says what to do, and that becomes the fix.
    /// An error of one sentence gets `usual_fix`.
    pub fn add_error(
        &mut self,
        check: &'static str,
        level: Level,
        message: impl ToString,
        usual_fix: &str,
    ) {
        let message = message.to_string();
        let (finding, fix) = message.rsplit_once(". ").unwrap_or((&message, usual_fix));
        self.add(check, level, finding, fix);
    }

    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(|finding| finding.level == Level::Problem)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for Finding { check, level, finding, fix } in &self.findings {
            let mark = ["ok", "WARNING", "PROBLEM"][*level as usize];
            writeln!(formatter, "{mark:<9}{check:<13}{}", finding.replace(char::is_control, " "))?;
            fix.iter()
                .try_for_each(|fix| writeln!(formatter, "{:<9}{:<13}{fix}", "", "  to fix:"))?;
        }
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        write!(
            formatter,
            "\nProblems: {}. Warnings: {}.",
            count(Level::Problem),
            count(Level::Warning)
        )
    }
}
