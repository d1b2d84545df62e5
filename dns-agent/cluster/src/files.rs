//! Reads and follows files that people edit.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

const POLL: Duration = Duration::from_millis(100);

/// Reads UTF-8, or UTF-16 as PowerShell writes it, with any kind of line ending. A byte that is
/// invalid, such as Latin-1 in a comment, becomes U+FFFD.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    // A byte order mark overrides this. Without one, YAML goes by where the first NUL is.
    let encoding = match bytes[..] {
        [1..=0x7f, 0, ..] => UTF_16LE,
        [0, 1..=0x7f, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, ..) = encoding.decode(&bytes);
    // Files that were joined with `cat` have a byte order mark in the middle.
    Ok(text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
}

/// Changes whenever one of its files does. It follows symbolic links, because the kubelet updates a
/// mounted ConfigMap by replacing one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint(Vec<(PathBuf, Option<[i64; 4]>)>);

impl Fingerprint {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let stamp = |file: fs::Metadata| {
            [file.ino() as i64, file.len() as i64, file.ctime(), file.ctime_nsec()]
        };
        Self(
            paths
                .into_iter()
                .map(|path| (path.clone(), fs::metadata(path).ok().map(stamp)))
                .collect(),
        )
    }

    /// Waits for a change, and then until the files stop changing: an editor empties a file before it
    /// writes the new text.
    pub async fn wait_for_change(&mut self, take: impl Fn() -> Self) {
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
