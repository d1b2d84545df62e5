//! Findings, each with its fix.

use std::fmt;

use serde::Serialize;

pub const NO_OBJECTION: &str = "Nothing, if that is as intended";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Reflex does less than it could, and no harm.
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

pub fn some_of(names: &[String]) -> String {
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
        self.note(check, Level::Warning, finding, fix);
    }

    pub fn note(&mut self, check: &'static str, level: Level, finding: impl ToString, fix: &str) {
        self.findings.push(Finding {
            check,
            level,
            finding: finding.to_string(),
            fix: Some(fix.to_owned()),
        });
    }

    /// As a rule, the agent's own messages end with a sentence that says what to do.
    pub fn relay(
        &mut self,
        check: &'static str,
        level: Level,
        message: impl ToString,
        otherwise: &str,
    ) {
        let message = message.to_string();
        let (finding, fix) = message.rsplit_once(". ").unwrap_or((&message, otherwise));
        self.note(check, level, finding, fix);
    }

    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(|it| it.level == Level::Problem)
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
        let count = |level| self.findings.iter().filter(|it| it.level == level).count();
        write!(
            formatter,
            "\nProblems: {}. Warnings: {}.",
            count(Level::Problem),
            count(Level::Warning)
        )
    }
}
