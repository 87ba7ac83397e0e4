//! Writes a file whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use unipool_ir::{Error, Result, error};

use crate::Array;

/// What to save to. A path converts into it.
#[non_exhaustive]
pub enum Output<'a> {
    /// A file, which is replaced only once the new one is complete.
    Path(PathBuf),
    /// Anything else that takes bytes.
    Writer(&'a mut dyn Write),
}

impl<P: AsRef<Path>> From<P> for Output<'_> {
    fn from(path: P) -> Self {
        Self::Path(path.as_ref().to_owned())
    }
}

impl Output<'_> {
    /// Has `contents` write the file. An [`Error`] within its error comes out as it went in.
    pub(crate) fn write(self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let (name, outcome) = match self {
            Self::Writer(writer) => ("the file object".to_owned(), buffered(writer, contents)),
            Self::Path(path) => (format!("{path:?}"), replace(&path, contents)),
        };
        outcome.map_err(|cause| {
            cause
                .downcast::<Error>()
                .unwrap_or_else(|cause| error!(Runtime, "[save] Cannot write {name}: {cause}"))
        })
    }
}

fn buffered(
    writer: &mut dyn Write,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = BufWriter::new(writer);
    contents(&mut writer)?;
    writer.flush()
}

fn replace(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    // A pipe or a device is written, not replaced.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return buffered(&mut File::create(path)?, contents);
    }
    let path = destination(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut file = tempfile::Builder::new()
        .prefix(".unipool-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    buffered(file.as_file_mut(), contents)?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
        // Only when there is something to lose is a crash of the machine worth waiting for the disk.
        sync(file.as_file())?;
    }
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// On a Mac `sync_data` also flushes the drive's cache, which network shares refuse. They take a plain `fsync`.
fn sync(file: &File) -> io::Result<()> {
    file.sync_data().or_else(|cause| match rustix::io::Errno::from_io_error(&cause) {
        Some(rustix::io::Errno::NOTSUP | rustix::io::Errno::NOTTY) => Ok(rustix::fs::fsync(file)?),
        _ => Err(cause),
    })
}

/// Where `path` leads, which need not exist yet: a link stays, and is written through.
fn destination(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|cause| match fs::read_link(path) {
        Ok(target) if cause.kind() == io::ErrorKind::NotFound => {
            destination(&path.with_file_name("").join(target))
        }
        Ok(_) => Err(cause),
        Err(_) => std::path::absolute(path),
    })
}

/// Evaluates `array`, and writes its elements in row-major order.
pub(crate) fn write_elements(writer: &mut dyn Write, array: &Array) -> io::Result<()> {
    let view = array.read_contiguous().map_err(io::Error::other)?;
    // In pieces, since compression or a slow disk can take long enough for Ctrl-C.
    view.as_bytes().unwrap_or_default().chunks(1 << 20).try_for_each(|piece| {
        unipool_runtime::poll_wait_hook().map_err(io::Error::other)?;
        writer.write_all(piece)
    })
}
