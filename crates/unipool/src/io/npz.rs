//! NumPy's format for several arrays: a zip archive of npy files.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use crc32fast::Hasher;
use parking_lot::Mutex;
use unipool_ir::{Result, ensure};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::input::CHUNK;
use super::npy::{self, Header, Refusal};
use super::{Input, Named, Output, Reader};
use crate::Array;

/// No deflate stream expands more than this, so a header that claims more is lying.
const MAX_EXPANSION: u64 = 1032;

type Archive = Arc<Mutex<ZipArchive<BufReader<Reader>>>>;

/// The arrays in an npz file, compressed or not. A member that no dtype holds, such as a string, is an error.
pub fn load_npz(input: impl Into<Input>) -> Result<Named<Array>> {
    let reader = Reader::open(input.into())?;
    let (arrays, others) = members(&reader)?;
    match others.into_iter().next() {
        Some((name, contents)) => Err(reader.error(format!("in {name:?}, {}", Refusal::Foreign(contents)))),
        None => Ok(arrays),
    }
}

/// The arrays in an npz file; and its other members, each with what it holds, such as "strings".
pub fn load_npz_numbers(input: impl Into<Input>) -> Result<(Named<Array>, Named<String>)> {
    members(&Reader::open(input.into())?)
}

fn members(reader: &Reader) -> Result<(Named<Array>, Named<String>)> {
    let archive = ZipArchive::new(BufReader::new(reader.clone()));
    let archive =
        archive.map_err(|cause| reader.error(format!("it is truncated or not an npz file ({cause}).")))?;
    let (count, archive) = (archive.len(), Arc::new(Mutex::new(archive)));
    let (mut arrays, mut others) = (Vec::new(), Vec::new());
    for number in 0..count {
        let (file_name, member) = member(reader, &archive, number)?;
        let name = file_name.strip_suffix(".npy").unwrap_or(&file_name).to_owned();
        match member {
            Member::Array(array) => arrays.push((name, array)),
            Member::Other(contents) => others.push((name, contents)),
            Member::Folder => {}
        }
    }
    Ok((arrays, others))
}

enum Member {
    Array(Array),
    Other(String),
    Folder,
}

fn member(reader: &Reader, archive: &Archive, number: usize) -> Result<(String, Member)> {
    let mut locked = archive.lock();
    let mut entry = locked.by_index(number).map_err(|cause| reader.error(cause))?;
    let name = entry.name().map_err(|cause| reader.error(cause))?.into_owned();
    let header = match Header::read(&mut entry) {
        Ok(header) => header,
        Err(Refusal::Foreign(contents)) => return Ok((name, Member::Other(contents))),
        Err(cause) if name.ends_with(".npy") => return Err(reader.error(format!("in {name:?}, {cause}"))),
        Err(_) if name.ends_with('/') => return Ok((name, Member::Folder)),
        Err(_) => return Ok((name, Member::Other("a file of another format".into()))),
    };
    reader.validate(&header.spec)?;
    let room = entry.size().min(entry.compressed_size().min(reader.len()).saturating_mul(MAX_EXPANSION));
    if header.length + header.spec.bytes() as u64 > room {
        return Err(reader.error(format!("{name:?} is truncated: its header claims more than it holds.")));
    }
    let (archive, skipped) = (archive.clone(), header.length);
    let array = match entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored) {
        Some(start) if reader.is_mapped() => header.array_at(reader, start.saturating_add(skipped))?,
        Some(start) => {
            reader.require(start, entry.size())?;
            let (stored, name) =
                (Stored { start, size: entry.size(), checksum: entry.crc32() }, name.clone());
            header.array_from(reader, move |reader, target| stored.read(reader, &name, skipped, target))?
        }
        None => header.array_from(reader, move |reader, target| {
            inflate(&archive, number, skipped, target).map_err(|cause| reader.error(cause))
        })?,
    };
    Ok((name, Member::Array(array)))
}

/// A member that is not compressed, and so can be read and checked on all cores.
struct Stored {
    start: u64,
    size: u64,
    checksum: u32,
}

impl Stored {
    fn read(&self, reader: &Reader, name: &str, skipped: u64, target: &mut [u8]) -> Result<()> {
        reader.read_at(self.start + skipped, target)?;
        let mut parts = vec![Hasher::new(); target.len().div_ceil(CHUNK)];
        unipool_cpu::parallel_each(parts.iter_mut().zip(target.chunks(CHUNK)), |(part, chunk)| {
            part.update(chunk);
            Ok(())
        })?;
        let mut whole = Hasher::new();
        self.feed(reader, 0..skipped, &mut whole)?;
        parts.iter().for_each(|part| whole.combine(part));
        self.feed(reader, skipped + target.len() as u64..self.size, &mut whole)?;
        match whole.finalize() == self.checksum {
            true => Ok(()),
            false => Err(reader.error(format!("{name:?} is damaged: its checksum does not match."))),
        }
    }

    /// Adds bytes that lie around the elements to a checksum.
    fn feed(&self, reader: &Reader, range: Range<u64>, hasher: &mut Hasher) -> Result<()> {
        for offset in range.clone().step_by(CHUNK) {
            let mut bytes = vec![0; (range.end - offset).min(CHUNK as u64) as usize];
            reader.read_at(self.start + offset, &mut bytes)?;
            hasher.update(&bytes);
        }
        Ok(())
    }
}

fn inflate(archive: &Archive, number: usize, skipped: u64, target: &mut [u8]) -> io::Result<()> {
    let mut archive = archive.lock();
    let mut entry = archive.by_index(number)?;
    io::copy(&mut entry.by_ref().take(skipped), &mut io::sink())?;
    entry.read_exact(target)?;
    // The checksum is compared at the end.
    io::copy(&mut entry.take(1), &mut io::sink()).map(drop)
}

/// Writes an npz file.
pub fn save_npz<'a>(
    output: impl Into<Output<'a>>,
    arrays: &[(String, Array)],
    compressed: bool,
) -> Result<()> {
    for (name, _) in arrays {
        ensure!(
            name.len() < 65_000 && !name.contains('\0'),
            "[savez] A zip archive cannot hold the name {name:?}."
        );
    }
    crate::eval(arrays.iter().map(|(_, array)| array))?;
    let method = if compressed { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    output.into().write(|writer| {
        let mut archive = ZipWriter::new_stream(writer);
        for (name, array) in arrays {
            let options = SimpleFileOptions::default().compression_method(method).with_alignment(64);
            archive.start_file(format!("{name}.npy"), options.large_file(array.nbytes() > 1 << 31))?;
            npy::write(&mut archive, array)?;
        }
        Ok(archive.finish().map(drop)?)
    })
}
