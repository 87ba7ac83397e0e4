//! Reads parts of a file long after it was opened, and notices if it has changed meanwhile.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use unipool_ir::{Error, Layout, Result, Spec, error};
use unipool_runtime::{ForeignMemory, map_file};

use crate::array::ForeignArray;
use crate::graph::Op;
use crate::{Array, Stream};

/// A file up to this size is read at once, and needs no watching.
const SMALL: u64 = 1 << 20;
/// An open file survives being replaced or deleted, but descriptors run out: beyond this many, files are
/// opened again for each read.
const MAX_OPEN: usize = 128;
pub(crate) const MAX_HEADER: u64 = 1 << 30;
pub(super) const CHUNK: usize = 4 << 20;
/// Writes closer together than this can get the same modification time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// What to load from. A path converts into it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    /// A file, read when the arrays are evaluated. If it is rewritten before then, they fail.
    Path(PathBuf),
    /// A file whose pages the arrays use in place, shared with other processes. It must not change while
    /// they live: they would change too, and if it shrinks the process is killed.
    Mapped(PathBuf),
    /// The contents of a file.
    Bytes(Vec<u8>),
}

impl<P: AsRef<Path>> From<P> for Input {
    fn from(path: P) -> Self {
        Self::Path(path.as_ref().to_owned())
    }
}

#[derive(PartialEq)]
struct Version {
    identity: (u64, u64),
    length: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            identity: (metadata.dev(), metadata.ino()),
            length: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }
}

enum Contents {
    Bytes(Vec<u8>),
    File { path: PathBuf, open: Option<File>, version: Version, mapping: Option<ForeignMemory> },
}

impl Drop for Contents {
    fn drop(&mut self) {
        if matches!(self, Self::File { open: Some(_), .. }) {
            OPEN.fetch_sub(1, Relaxed);
        }
    }
}

/// An opened [`Input`], with a position of its own for reading headers.
#[derive(Clone)]
pub(crate) struct Reader {
    name: Arc<str>,
    contents: Arc<Contents>,
    pub(crate) position: u64,
}

impl Reader {
    pub(crate) fn open(input: Input) -> Result<Self> {
        let (path, mapped) = match input {
            Input::Bytes(bytes) => {
                return Ok(Self {
                    name: "the file object".into(),
                    contents: Contents::Bytes(bytes).into(),
                    position: 0,
                });
            }
            Input::Path(path) => (path, false),
            Input::Mapped(path) => (path, true),
        };
        let contents = open_file(&path, mapped)
            .map_err(|cause| error!(Runtime, "[load] Cannot open {path:?}: {cause}"))?;
        Ok(Self { name: format!("{path:?}").into(), contents: contents.into(), position: 0 })
    }

    pub(crate) fn len(&self) -> u64 {
        match &*self.contents {
            Contents::Bytes(bytes) => bytes.len() as u64,
            Contents::File { version, .. } => version.length,
        }
    }

    pub(crate) fn is_mapped(&self) -> bool {
        matches!(&*self.contents, Contents::File { mapping: Some(_), .. })
    }

    pub(crate) fn error(&self, cause: impl Display) -> Error {
        error!(Runtime, "[load] Cannot read {}: {cause}", self.name)
    }

    /// Checks that the file has `length` bytes at `offset`, before anyone allocates room for them.
    pub(crate) fn require(&self, offset: u64, length: u64) -> Result<()> {
        match offset.checked_add(length).filter(|&end| end <= self.len()) {
            Some(_) => Ok(()),
            None => Err(self.error(format!(
                "it is truncated: {length} bytes at offset {offset} pass its end at {}.",
                self.len()
            ))),
        }
    }

    /// Checks that a header goes on for `length` bytes from `offset`. In a large file that is damaged, a length
    /// can lie within the file and still be more than there is memory for.
    pub(crate) fn require_header(&self, offset: u64, length: u64) -> Result<()> {
        self.require(offset, length)?;
        match offset + length {
            ..=MAX_HEADER => Ok(()),
            end => Err(self.error(format!("its header claims {end} bytes, and the limit is {MAX_HEADER}."))),
        }
    }

    /// The next `length` bytes of the header.
    pub(crate) fn take_bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        self.require_header(self.position, length)?;
        let mut bytes = vec![0; length as usize];
        self.read_at(self.position, &mut bytes)?;
        self.position += length;
        Ok(bytes)
    }

    /// The next bytes as a little-endian number.
    pub(crate) fn take_number<T: bytemuck::Pod>(&mut self) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(&self.take_bytes(size_of::<T>() as u64)?))
    }

    pub(crate) fn read_at(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.require(offset, target.len() as u64)?;
        let (path, open, version) = match &*self.contents {
            Contents::Bytes(bytes) => {
                unipool_cpu::copy_bytes(&bytes[offset as usize..][..target.len()], target);
                return Ok(());
            }
            Contents::File { path, open, version, .. } => (path, open, version),
        };
        let changed =
            |cause: &dyn Display| self.error(format!("it has changed since it was opened ({cause})."));
        let reopened =
            open.is_none().then(|| File::open(path)).transpose().map_err(|cause| changed(&cause))?;
        let file = open.iter().chain(&reopened).next().expect("it is one or the other");
        let chunks = target.chunks_mut(CHUNK).enumerate();
        let read = unipool_cpu::parallel_each(chunks, |(number, chunk)| {
            file.read_exact_at(chunk, offset + (number * CHUNK) as u64).map_err(|cause| self.error(cause))
        });
        // Looked at afterwards, so that a write during the read is seen too.
        match Version::of(file) {
            Ok(now) if now == *version => read,
            _ => Err(changed(&"it was modified or replaced")),
        }
    }

    /// Refuses a header's shape if it is too large, before any arithmetic is done on it.
    pub(crate) fn validate(&self, spec: &Spec) -> Result<()> {
        spec.validate("header").map_err(|cause| self.error(cause))
    }

    /// The array that lies at `offset` in row-major order.
    pub(crate) fn array(&self, offset: u64, spec: Spec) -> Result<Array> {
        self.validate(&spec)?;
        self.require(offset, spec.bytes() as u64)?;
        if let Contents::File { mapping: Some(mapping), .. } = &*self.contents
            && let Some(memory) = mapping.slice(offset as usize..offset as usize + spec.bytes())
        {
            let byte_strides = Layout::contiguous(&spec.shape)
                .strides
                .iter()
                .map(|s| s * spec.dtype.size() as isize)
                .collect();
            let mapped = ForeignArray {
                memory,
                dtype: spec.dtype,
                shape: spec.shape.clone(),
                byte_strides,
                byte_offset: 0,
            };
            if mapped.can_adopt() {
                return mapped.into_tensor(false).map(Array::from_tensor);
            }
        }
        self.computed(spec, move |reader, target| reader.read_at(offset, target))
    }

    /// An array whose bytes `decode` makes from the file when it is evaluated.
    pub(crate) fn computed(
        &self,
        spec: Spec,
        decode: impl Fn(&Self, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Array> {
        self.validate(&spec)?;
        let reader = self.clone();
        Ok(Array::record(
            Op::Load(Arc::new(move |target| decode(&reader, target))),
            spec,
            Some(Stream::current()?),
            &[],
        ))
    }
}

fn open_file(path: &Path, mapped: bool) -> io::Result<Contents> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && (mapped && metadata.len() > 0 || metadata.len() > SMALL) {
        let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
        std::thread::sleep(CLOCK_TICK.saturating_sub(age.unwrap_or(CLOCK_TICK)));
        let (path, version) = (std::path::absolute(path)?, Version::of(&file)?);
        let mapping = mapped.then(|| map_file(&file)).transpose()?;
        let counted = OPEN.fetch_update(Relaxed, Relaxed, |open| (open < MAX_OPEN).then_some(open + 1));
        return Ok(Contents::File { path, open: counted.is_ok().then_some(file), version, mapping });
    }
    // A device may never end.
    if !metadata.is_file() && !std::os::unix::fs::FileTypeExt::is_fifo(&metadata.file_type()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Contents::Bytes(bytes))
}

impl Read for Reader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let length = self.len().saturating_sub(self.position).min(target.len() as u64);
        if length > 0 {
            self.read_at(self.position, &mut target[..length as usize]).map_err(io::Error::other)?;
            self.position += length;
        }
        Ok(length as usize)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
