//! Makes `bpftool` print a record's name as text.
//!
//! `bpftool` prints only arrays of C's `char` as text. rustc cannot emit that type, so this marks
//! `i8` as `char` in the object's BTF.

use anyhow::{Context, Result};
use object::{Object, ObjectSection};

const KIND_INT: u32 = 1;
const ENCODING_CHAR: u8 = 2;

pub fn mark_i8_as_char(elf: &mut [u8]) -> Result<()> {
    let file = object::File::parse(&*elf)?;
    let range = file.section_by_name(".BTF").and_then(|section| section.file_range());
    let (start, len) = range.context("the object has no BTF")?;
    let btf = &mut elf[start as usize..][..len as usize];

    let word = |at: usize| u32::from_le_bytes([btf[at], btf[at + 1], btf[at + 2], btf[at + 3]]);
    let [header, types, types_len, strings] = [4, 8, 12, 16].map(|at| word(at) as usize);
    // An integer type is four words: its name, its kind, its size and its encoding.
    let is_i8 = |&at: &usize| {
        let name = btf.get(header + strings + word(at) as usize..);
        word(at + 4) == KIND_INT << 24 && name.is_some_and(|name| name.starts_with(b"i8\0"))
    };
    let mut offsets = (header + types..header + types + types_len - 12).step_by(4);
    let at = offsets.find(is_i8).context("the object's BTF has no i8")?;
    btf[at + 15] = ENCODING_CHAR;
    Ok(())
}
