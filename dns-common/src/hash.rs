//! Hashes over 64-bit words, cheap enough to run on every query.
//!
//! A name is hashed as lower-case dotted text with a final dot, padded with at least one NUL to a
//! whole number of words. A collision cannot cause a wrong answer, because the datapath also
//! compares the name.

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Folds one word into a running hash.
#[inline(always)]
pub const fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(MULTIPLIER);
    product ^ (product >> 29)
}

/// Picks one of `count` buckets by the top bits of a hash. Only those depend on every bit of the last
/// word that was mixed in, and neighbouring addresses differ only at that word's top.
#[inline(always)]
pub const fn bucket(hash: u64, count: usize) -> u32 {
    (((hash >> 32) * count as u64) >> 32) as u32
}

/// A checksum over a record. It keeps two independent hashes, so that the CPU can compute them in
/// parallel.
#[derive(Clone, Copy)]
pub struct Seal([u64; 2]);

impl Seal {
    #[inline(always)]
    pub const fn new(key: u64) -> Self {
        Self([key, !key])
    }

    #[inline(always)]
    pub const fn with(self, [first, second]: [u64; 2]) -> Self {
        Self([mix(self.0[0], first), mix(self.0[1], second)])
    }

    #[inline(always)]
    pub const fn value(self) -> u64 {
        self.0[0] ^ self.0[1].rotate_left(32)
    }
}

/// How many words hold a name of `len` characters and its padding.
#[inline(always)]
pub const fn name_words(len: usize) -> usize {
    len / 8 + 1
}

/// The hash of a name's text. It is the name's key in `reflex_present`.
pub fn name_hash(seed: u64, text: &[u8]) -> u64 {
    let (whole, rest) = text.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    whole.iter().chain([&last]).fold(seed, |hash, word| mix(hash, u64::from_ne_bytes(*word)))
}

/// The key of a question in the maps of records.
#[inline(always)]
pub const fn record_key(name_hash: u64, qtype: u16) -> u64 {
    mix(name_hash, qtype as u64)
}

/// Lower-cases the ASCII letters among eight bytes.
#[inline(always)]
pub const fn lowercase(word: u64) -> u64 {
    const EACH: u64 = 0x0101_0101_0101_0101;
    let low = word & (0x7f * EACH);
    let from_a = low + (0x80 - b'A' as u64) * EACH;
    let past_z = low + (0x7f - b'Z' as u64) * EACH;
    let capitals = from_a & !past_z & !word & (0x80 * EACH);
    word | (capitals >> 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lowercase_agrees_with_ascii_for_every_pair_of_neighbours() {
        for pair in 0..=u16::MAX {
            let [a, b] = pair.to_ne_bytes();
            let bytes = [a, b, a, a, b, b, a, b];
            let expected = bytes.map(|byte| byte.to_ascii_lowercase());
            assert_eq!(lowercase(u64::from_ne_bytes(bytes)).to_ne_bytes(), expected);
        }
    }

    #[test]
    fn neighbouring_addresses_get_buckets_of_their_own() {
        for (seed, byte) in (0..100).flat_map(|seed| [(seed, 6), (seed, 7)]) {
            let mut is_used = [false; 1024];
            for value in 0..=255 {
                let mut word = [0, 0, 0xff, 0xff, 10, 244, 0, 0];
                word[byte] = value;
                is_used[bucket(mix(mix(seed, 1), u64::from_ne_bytes(word)), 1024) as usize] = true;
            }
            let used = is_used.iter().filter(|&&is_used| is_used).count();
            assert!(used > 200, "{used} buckets for byte {byte}");
        }
    }

    #[test]
    fn a_name_hash_depends_on_the_seed_and_on_every_byte() {
        let name = *b"web.shop.svc.cluster.local.";
        assert_ne!(name_hash(1, &name), name_hash(2, &name));
        for at in 0..name.len() {
            let mut other = name;
            other[at] ^= 1;
            assert_ne!(name_hash(1, &name), name_hash(1, &other));
        }
    }
}
