//! Encodes an answer as a value of the kernel's maps.
//!
//! Every record carries a checksum, because the kernel reuses the memory of a deleted map entry at
//! once. A reader that is copying a record while the agent replaces it may get parts of two
//! records. So each reader, in the datapath and here, first copies the record and then verifies the
//! checksum on its own copy. If that fails, the datapath treats the query as a miss. The field is
//! called `seal` in `dns-common`.

use dns_common::{
    hash::{Seal, name_hash, name_words, record_key},
    limits::{MAX_REPLY, MAX_TTLS, NANOS_PER_SECOND},
    record::{HEAD_WORDS, Head, LARGE_WORDS, MEDIUM_WORDS, SMALL_WORDS},
    wire::{HEADER_LEN, QUESTION_TAIL_LEN},
};
use hickory_proto::{op::Message, serialize::binary::BinEncodable};

use crate::wire::{Answer, Name, Question, Sections};

/// The words in front of the data: the checksum, the `asked` mark and the head.
pub const FRONT_WORDS: usize = 2 + HEAD_WORDS;
pub const ASKED_WORD: usize = 1;

/// Every entry of a map takes the same room, so there is one map for each of three sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SizeClass {
    Small,
    Medium,
    Large,
}

impl SizeClass {
    pub const ALL: [Self; 3] = [Self::Small, Self::Medium, Self::Large];

    pub fn map(self) -> &'static str {
        ["reflex_records", "reflex_medium", "reflex_large"][self as usize]
    }

    /// What the kernel allocates for an entry.
    pub(super) fn bytes(self) -> usize {
        [256, 512, 2048][self as usize]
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

#[derive(Clone)]
pub struct KernelRecord {
    pub key: u64,
    pub size: SizeClass,
    words: Vec<u64>,
}

pub fn key_of(seed: u64, name: &Name, qtype: u16) -> u64 {
    record_key(name_hash(seed, name.as_str().as_bytes()), qtype)
}

/// The length of the reply, without an OPT record.
pub fn reply_len(name: &Name, answer: &Answer) -> usize {
    HEADER_LEN + name.as_str().len() + 1 + QUESTION_TAIL_LEN + answer.body().len()
}

fn checksum(key: u64, words: &[u64]) -> u64 {
    words.as_chunks().0.iter().copied().fold(Seal::new(key), Seal::with).value()
}

impl KernelRecord {
    /// `None` if the kernel could never send it.
    pub(super) fn new(
        seed: u64,
        name: &Name,
        qtype: u16,
        answer: &Answer,
        expiry: Expiry,
    ) -> Option<Self> {
        let text = name.as_str().as_bytes();
        let body = answer.body();
        // Only the TTLs of a record that expires are counted down.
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
        let [answers, authorities, additionals] = answer.counts();
        let addresses = answer.address_block();
        let head = Head {
            expires_ns: expiry.at_ns,
            ttl_surplus: expiry.ttl_surplus,
            qtype,
            flags: answer.flags(),
            answers,
            authorities,
            additionals,
            body_len: body.len() as u16,
            run_at: addresses.at as u16,
            run_count: addresses.count.try_into().ok()?,
            run_stride: addresses.stride.try_into().ok()?,
            name_len: text.len() as u8,
            labels: name.labels().count() as u8,
            words: (data.len() / 8) as u16,
        };
        let key = key_of(seed, name, qtype);
        let mut words = vec![0, 0];
        words.extend(bytemuck::cast::<_, [u64; HEAD_WORDS]>(head));
        words.extend(data.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        words[0] = checksum(key, &words[2..]);
        let size = SizeClass::ALL.into_iter().find(|size| data.len() / 8 <= size.words())?;
        Some(Self { key, size, words })
    }

    pub(super) fn with_key(mut self, key: u64) -> Self {
        self.key = key;
        self.words[0] = checksum(key, &self.words[2..]);
        self
    }

    /// Whether it is stored under another key than that of its `question`.
    pub fn is_shortcut(&self, seed: u64, question: &Question) -> bool {
        self.key != key_of(seed, &question.name, question.qtype.into())
    }

    /// Takes the copy of a map's value. `None` if that was replaced while it was being copied.
    pub fn from_words(key: u64, size: SizeClass, words: Vec<u64>) -> Option<Self> {
        let record = Self { key, size, words };
        let covered = record.words.get(2..FRONT_WORDS + usize::from(record.head().words))?;
        (checksum(key, covered) == record.checksum()).then_some(record)
    }

    fn head(&self) -> Head {
        *bytemuck::from_bytes(bytemuck::cast_slice(&self.words[2..FRONT_WORDS]))
    }

    /// The question, the reply and, for one that expires, the TTL that the kernel would give it.
    pub fn decode(&self, now_ns: u64) -> Option<(Question, Sections, Option<u32>)> {
        let head = self.head();
        let data = bytemuck::cast_slice(&self.words[FRONT_WORDS..]);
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

    /// Equal checksums mean equal records.
    pub fn checksum(&self) -> u64 {
        self.words[0]
    }

    pub fn padded<const WORDS: usize>(&self) -> [u64; WORDS] {
        std::array::from_fn(|at| self.words.get(at).copied().unwrap_or(0))
    }
}
