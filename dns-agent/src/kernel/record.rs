//! Lays an answer out as the kernel stores it.

use dns_common::{
    hash::{mix, name_hash, name_words, record_key},
    limits::{MAX_REPLY, MAX_TTLS},
    record::{HEAD_WORDS, Head, LARGE_WORDS, SMALL_WORDS},
    wire::{HEADER_LEN, QUESTION_TAIL_LEN},
};

use crate::wire::{Answer, Name};

/// The seal, the `asked` mark and the head.
const FRONT_WORDS: usize = 2 + HEAD_WORDS;
pub const ASKED_WORD: usize = 1;
pub type Small = [u64; FRONT_WORDS + SMALL_WORDS];
pub type Large = [u64; FRONT_WORDS + LARGE_WORDS];

#[derive(Clone, Copy, Default)]
pub struct Expiry {
    /// Zero for never.
    pub at_ns: u64,
    pub ttl_surplus: u32,
}

pub struct Encoded {
    pub key: u64,
    words: Vec<u64>,
}

pub fn key(seed: u64, name: &Name, qtype: u16) -> u64 {
    record_key(name_hash(seed, name.as_str().as_bytes()), qtype)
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
        let reply_len = HEADER_LEN + text.len() + 1 + QUESTION_TAIL_LEN + body.len();
        let offsets = Vec::from_iter(answer.ttl_offsets().take(if expiry.at_ns == 0 {
            0
        } else {
            MAX_TTLS + 1
        }));
        if reply_len > MAX_REPLY || offsets.len() > MAX_TTLS {
            return None;
        }
        let mut data = text.to_vec();
        data.resize(name_words(text.len()) * 8, 0);
        for part in [body, bytemuck::cast_slice(&offsets)] {
            data.extend(part);
            data.resize(data.len().next_multiple_of(8), 0);
        }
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
        words[0] = words[2..].iter().copied().fold(key, mix);
        (words.len() <= size_of::<Large>() / 8).then_some(Self { key, words })
    }

    /// Equal seals mean equal records.
    pub fn seal(&self) -> u64 {
        self.words[0]
    }

    pub fn is_large(&self) -> bool {
        self.words.len() > size_of::<Small>() / 8
    }

    pub fn padded<const WORDS: usize>(&self) -> [u64; WORDS] {
        std::array::from_fn(|at| self.words.get(at).copied().unwrap_or(0))
    }
}
