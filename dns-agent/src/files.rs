//! Reads and follows files that people edit.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

const POLL: Duration = Duration::from_millis(100);

/// Text in UTF-8 or, as PowerShell writes it, UTF-16, with any kind of line ending.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        // A stray Latin-1 byte is at home in a comment, and makes no valid name anywhere else.
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    // Files that were joined with `cat` have a byte order mark in the middle.
    Ok(text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
}

/// Changes whenever one of some files does. It follows links, which is how ConfigMaps are swapped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint(Vec<(PathBuf, Option<[i64; 4]>)>);

impl Fingerprint {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let stamp =
            |it: fs::Metadata| [it.ino() as i64, it.len() as i64, it.ctime(), it.ctime_nsec()];
        Self(
            paths
                .into_iter()
                .map(|path| (path.clone(), fs::metadata(path).ok().map(stamp)))
                .collect(),
        )
    }

    /// Waits for a change, and then for quiet: an editor empties a file before it fills it.
    pub async fn next(&mut self, take: impl Fn() -> Self) {
        let mut previous = self.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let current = take();
            if current != *self && current == previous {
                *self = current;
                return;
            }
            previous = current;
        }
    }
}
