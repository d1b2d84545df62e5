//! Lays an answer out as the kernel stores it.

use dns_common::{
    hash::{Seal, name_hash, name_words, record_key},
    limits::{MAX_REPLY, MAX_TTLS, NANOS_PER_SECOND},
    record::{HEAD_WORDS, Head, LARGE_WORDS, MEDIUM_WORDS, SMALL_WORDS},
    wire::{HEADER_LEN, QUESTION_TAIL_LEN},
};
use hickory_proto::{op::Message, serialize::binary::BinEncodable};

use crate::wire::{Answer, Name, Question, Sections};

/// The seal, the `asked` mark and the head.
pub const FRONT_WORDS: usize = 2 + HEAD_WORDS;
pub const ASKED_WORD: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Shelf {
    Small,
    Medium,
    Large,
}

impl Shelf {
    pub const ALL: [Self; 3] = [Self::Small, Self::Medium, Self::Large];

    pub fn map(self) -> &'static str {
        ["reflex_records", "reflex_medium", "reflex_large"][self as usize]
    }

    fn words(self) -> usize {
        [SMALL_WORDS, MEDIUM_WORDS, LARGE_WORDS][self as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub struct Expiry {
    /// Zero for never.
    pub at_ns: u64,
    pub ttl_surplus: u32,
}

pub struct Encoded {
    pub key: u64,
    pub shelf: Shelf,
    words: Vec<u64>,
}

pub fn key(seed: u64, name: &Name, qtype: u16) -> u64 {
    record_key(name_hash(seed, name.as_str().as_bytes()), qtype)
}

/// Without an OPT record.
pub fn reply_len(name: &Name, answer: &Answer) -> usize {
    HEADER_LEN + name.as_str().len() + 1 + QUESTION_TAIL_LEN + answer.body().len()
}

fn seal(key: u64, words: &[u64]) -> u64 {
    words.as_chunks().0.iter().copied().fold(Seal::new(key), Seal::with).value()
}

impl Encoded {
    /// `None` if the kernel could never send it.
    pub fn new(
        seed: u64,
        name: &Name,
        qtype: u16,
        answer: &Answer,
        expiry: Expiry,
    ) -> Option<Self> {
        let (text, body) = (name.as_str().as_bytes(), answer.body());
        let most = if expiry.at_ns == 0 { 0 } else { MAX_TTLS + 1 };
        let offsets = Vec::from_iter(answer.ttl_offsets().take(most));
        if reply_len(name, answer) > MAX_REPLY || offsets.len() > MAX_TTLS {
            return None;
        }
        let mut data = text.to_vec();
        data.resize(name_words(text.len()) * 8, 0);
        for part in [body, bytemuck::cast_slice(&offsets)] {
            data.extend(part);
            data.resize(data.len().next_multiple_of(8), 0);
        }
        data.resize(data.len().next_multiple_of(16), 0);
        let ([answers, authorities, additionals], run) = (answer.counts(), answer.run());
        let head = Head {
            expires_ns: expiry.at_ns,
            ttl_surplus: expiry.ttl_surplus,
            qtype,
            flags: answer.flags(),
            answers,
            authorities,
            additionals,
            body_len: body.len() as u16,
            run_at: run.at as u16,
            run_count: run.count.try_into().ok()?,
            run_stride: run.stride.try_into().ok()?,
            name_len: text.len() as u8,
            labels: name.labels().count() as u8,
            words: (data.len() / 8) as u16,
        };
        let key = key(seed, name, qtype);
        let mut words = vec![0, 0];
        words.extend(bytemuck::cast::<_, [u64; HEAD_WORDS]>(head));
        words.extend(data.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        words[0] = seal(key, &words[2..]);
        let shelf = Shelf::ALL.into_iter().find(|shelf| data.len() / 8 <= shelf.words())?;
        Some(Self { key, shelf, words })
    }

    /// `None` if it was replaced while it was being copied.
    pub fn read(key: u64, shelf: Shelf, words: Vec<u64>) -> Option<Self> {
        let record = Self { key, shelf, words };
        let sealed = record.words.get(2..FRONT_WORDS + usize::from(record.head().words))?;
        (seal(key, sealed) == record.seal()).then_some(record)
    }

    fn head(&self) -> Head {
        *bytemuck::from_bytes(bytemuck::cast_slice(&self.words[2..FRONT_WORDS]))
    }

    /// The question, the reply and, for one that expires, the TTL that the kernel would give it.
    pub fn decode(&self, now_ns: u64) -> Option<(Question, Sections, Option<u32>)> {
        let (head, data) = (self.head(), bytemuck::cast_slice(&self.words[FRONT_WORDS..]));
        let text = str::from_utf8(data.get(..head.name_len.into())?).ok()?;
        let name = if text.is_empty() { Name::default() } else { text.parse().ok()? };
        let question = Question::new(name, head.qtype.into());
        let header = [0, head.flags, 1, head.answers, head.authorities, head.additionals];
        let mut message = Vec::from(header.map(u16::to_be_bytes).as_flattened());
        message.extend(question.to_wire().to_bytes().ok()?);
        message.extend(data.get(name_words(text.len()) * 8..)?.get(..head.body_len.into())?);
        let left = head.expires_ns.saturating_sub(now_ns).div_ceil(NANOS_PER_SECOND) as u32;
        let ttl = (head.expires_ns != 0).then_some(left + head.ttl_surplus);
        Some((question, Message::from_vec(&message).ok()?.into(), ttl))
    }

    /// Equal seals mean equal records.
    pub fn seal(&self) -> u64 {
        self.words[0]
    }

    pub fn padded<const WORDS: usize>(&self) -> [u64; WORDS] {
        std::array::from_fn(|at| self.words.get(at).copied().unwrap_or(0))
    }
}
