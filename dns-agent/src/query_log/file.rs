//! A file that is rotated by its size.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

pub struct RotatingFile {
    path: PathBuf,
    max_bytes: u64,
    rotated_files: u32,
}

/// The log says what each pod looks up, so it is not for every user to read.
fn open(path: &Path, flags: i32) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).custom_flags(flags).open(path)
}

impl RotatingFile {
    pub fn create(path: &Path, max_bytes: u64, rotated_files: u32) -> io::Result<Self> {
        // Opening a pipe that has no reader must not hold up the agent's start.
        open(path, libc::O_NONBLOCK)?;
        // Rotation must move the file, and not a link to it. A link to a pipe has no other name.
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        Ok(Self { path, max_bytes, rotated_files })
    }

    /// The file is opened anew for each batch, so another program may move, empty or delete it.
    pub fn append(&self, lines: &[u8]) -> io::Result<()> {
        let mut file = open(&self.path, 0)?;
        let metadata = file.metadata()?;
        let mut len = metadata.len();
        if metadata.is_file() && len > 0 && len + lines.len() as u64 > self.max_bytes {
            self.rotate()?;
            (file, len) = (open(&self.path, 0)?, 0);
        }
        // A full disk must not leave half a line for the next to be joined to.
        file.write_all(lines).inspect_err(|_| _ = file.set_len(len))
    }

    fn rotate(&self) -> io::Result<()> {
        let numbered = |number| match number {
            0 => self.path.clone(),
            _ => self.path.with_added_extension(format!("{number}")),
        };
        for number in (0..self.rotated_files).rev() {
            match fs::rename(numbered(number), numbered(number + 1)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
