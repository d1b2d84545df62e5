//! Reads and follows files that people edit.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Cursor, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use encoding_rs::{Decoder, UTF_8, UTF_16BE, UTF_16LE};

const POLL: Duration = Duration::from_millis(100);

trait ReadAndSeek: Read + Seek {}
impl<T: Read + Seek> ReadAndSeek for T {}

/// Reads UTF-8, or UTF-16 as PowerShell writes it, with any kind of line ending, and yields UTF-8. A
/// byte that is invalid, such as Latin-1 in a comment, becomes U+FFFD.
pub struct TextFile(Box<dyn ReadAndSeek>);

impl TextFile {
    /// A regular file is never whole in memory.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(match path.is_file() {
            true => Box::new(File::open(path)?),
            false => Box::new(Cursor::new(fs::read(path)?)),
        }))
    }

    /// From the start.
    pub fn reader(&mut self) -> io::Result<impl BufRead> {
        let mut start = Vec::new();
        self.0.rewind()?;
        self.0.by_ref().take(2).read_to_end(&mut start)?;
        self.0.rewind()?;
        // A byte order mark overrides this. Without one, YAML goes by where the first NUL is.
        let encoding = match start[..] {
            [1..=0x7f, 0] => UTF_16LE,
            [0, 1..=0x7f] => UTF_16BE,
            _ => UTF_8,
        };
        let (decoder, text) = (encoding.new_decoder(), Cursor::default());
        let source = BufReader::new(&mut self.0);
        Ok(BufReader::new(Decoded { source, decoder: Some(decoder), text, follows_return: false }))
    }

    pub fn text(&mut self) -> io::Result<String> {
        io::read_to_string(self.reader()?)
    }

    pub fn is_blank(&mut self) -> io::Result<bool> {
        let is_visible = |byte: &io::Result<u8>| !byte.as_ref().is_ok_and(u8::is_ascii_whitespace);
        Ok(self.reader()?.bytes().find(is_visible).transpose()?.is_none())
    }
}

pub fn read_text(path: &Path) -> io::Result<String> {
    TextFile::open(path)?.text()
}

struct Decoded<R> {
    source: R,
    /// `None` after the end.
    decoder: Option<Decoder>,
    text: Cursor<String>,
    follows_return: bool,
}

impl<R: BufRead> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.text.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let bytes = self.source.fill_buf()?;
            let mut text = String::with_capacity(3 * bytes.len() + 16);
            let (_, used, _) = decoder.decode_to_string(bytes, &mut text, bytes.is_empty());
            self.decoder.take_if(|_| bytes.is_empty());
            self.source.consume(used);
            text.retain(|character| {
                let ends_return = self.follows_return && character == '\n';
                self.follows_return = character == '\r';
                // Files that were joined with `cat` have a byte order mark in the middle.
                !ends_return && character != '\u{feff}'
            });
            self.text = Cursor::new(text.replace('\r', "\n"));
        }
        self.text.read(buffer)
    }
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
