//! The totals of a trial, and the questions behind them.

use std::{cmp::Reverse, collections::HashMap};

use hickory_proto::op::{Message, ResponseCode};
use strum::VariantArray;

use super::judgement::{Comparison, Judgement, Problem};
use crate::{
    event::QueryEvent,
    wire::{Question, Sections, text},
};

/// The most questions in each list. Further ones are only counted.
const MAX_FINDINGS: usize = 256;
const MAX_RECORDS_SHOWN: usize = 8;
const MAX_DATA_SHOWN: usize = 256;

/// The texts are those of the last time.
#[derive(Clone, Debug)]
pub struct Finding {
    pub question: Question,
    pub count: u64,
    pub from: String,
    pub source: &'static str,
    /// Whether a cache may explain the difference.
    pub is_transient: bool,
    pub reflex: Option<String>,
    pub actual: String,
}

#[derive(Default)]
struct FindingList(HashMap<Question, Finding>);

impl FindingList {
    /// Returns the finding if it is new.
    fn add(&mut self, event: &QueryEvent, judgement: &Judgement) -> Option<&Finding> {
        let question = &event.question;
        let count = self.0.get(question).map_or(0, |known| known.count);
        if count == 0 && self.0.len() == MAX_FINDINGS {
            return None;
        }
        let ours = judgement.answer.as_ref().and_then(|answer| answer.unpack(question));
        let finding = Finding {
            question: question.clone(),
            count: count + 1,
            from: event.sender(),
            source: judgement.source.into(),
            is_transient: judgement.comparison == Comparison::DiffersCached,
            reflex: ours.as_ref().map(describe),
            actual: describe_actual(event, judgement.problem),
        };
        let stored = self.0.entry(question.clone()).insert_entry(finding).into_mut();
        (count == 0).then_some(stored)
    }

    fn sorted(&self) -> Vec<Finding> {
        let mut all = Vec::from_iter(self.0.values().cloned());
        all.sort_by_key(|it| (Reverse(it.count), it.question.name.clone(), it.question.qtype));
        all
    }
}

#[derive(Default)]
pub struct Findings {
    comparisons: [u64; Comparison::VARIANTS.len()],
    /// For each problem, all and the avoidable ones.
    problems: [(u64, u64); Problem::VARIANTS.len()],
    differences: FindingList,
    /// These are kept apart, so that names whose addresses keep changing crowd no real difference out.
    transient: FindingList,
    avoidable: FindingList,
}

impl Findings {
    /// Returns a real difference the first time that it is found.
    pub fn add(&mut self, event: &QueryEvent, judgement: &Judgement) -> Option<&Finding> {
        self.comparisons[judgement.comparison as usize] += 1;
        if let Some(problem) = judgement.problem {
            let (total, avoidable) = &mut self.problems[problem as usize];
            *total += 1;
            *avoidable += u64::from(judgement.is_avoidable);
        }
        if judgement.is_avoidable {
            self.avoidable.add(event, judgement);
        }
        if judgement.comparison == Comparison::DiffersCached {
            self.transient.add(event, judgement);
        }
        (judgement.comparison == Comparison::Differs)
            .then(|| self.differences.add(event, judgement))?
    }

    /// These queries came too fast to be judged.
    pub fn add_missed(&mut self, count: u64) {
        self.comparisons[Comparison::Unknown as usize] += count;
    }

    pub fn count(&self, comparison: Comparison) -> u64 {
        self.comparisons[comparison as usize]
    }

    /// All, and the avoidable ones.
    pub fn problems(&self, problem: Problem) -> (u64, u64) {
        self.problems[problem as usize]
    }

    /// The real ones first, and among those the most frequent.
    pub fn differences(&self) -> Vec<Finding> {
        [self.differences.sorted(), self.transient.sorted()].concat()
    }

    pub fn avoidable(&self) -> Vec<Finding> {
        self.avoidable.sorted()
    }
}

fn describe(reply: &Sections) -> String {
    let mut data = Vec::from_iter(reply.answers.iter().map(text::data));
    data.sort();
    // The text is ASCII, so it may be cut anywhere.
    data.iter_mut().for_each(|it| it.truncate(MAX_DATA_SHOWN));
    match reply.rcode() {
        ResponseCode::NoError if data.is_empty() => "NODATA".to_owned(),
        ResponseCode::NoError if data.len() > MAX_RECORDS_SHOWN => {
            let rest = data.len() - MAX_RECORDS_SHOWN;
            format!("{} and {rest} more", data[..MAX_RECORDS_SHOWN].join(", "))
        }
        ResponseCode::NoError => data.join(", "),
        other => text::rcode(other).to_owned(),
    }
}

fn describe_actual(event: &QueryEvent, problem: Option<Problem>) -> String {
    let Some(rcode) = event.rcode else { return "no reply".to_owned() };
    let reply = event.reply.as_ref().and_then(|it| Message::from_vec(it).ok());
    let reply = reply.map_or_else(|| text::rcode(rcode).to_owned(), |it| describe(&it.into()));
    match problem {
        Some(Problem::Stalled) => format!("{reply} after {:.1?}", event.duration),
        _ => reply,
    }
}
