//! Fourier transforms: `rustfft` and `realfft` on each line, with the lines shared among threads.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftPlanner};
use unipool_ir::{Complex32, Fft, Result, error};
use unipool_runtime::{Launch, Scratch};

use crate::memory::{Address, Grid, Workspace, copy_grid};
use crate::simd::vectorized;
use crate::threads::{Tasks, share};

/// Below this length `realfft` is as fast.
const HALVED_FROM: usize = 64;
const SIZE: usize = size_of::<Complex32>();

/// The plan of type `P` for a length and direction. The latest few are kept, since making one costs
/// many transforms.
fn plan<P: Any + Clone + Send>(length: usize, inverse: bool, make: impl FnOnce() -> P) -> P {
    const KEPT: usize = 16;
    type Entry = ((usize, bool), Box<dyn Any + Send>);
    static PLANS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);
    let known = plans().iter().filter(|e| e.0 == (length, inverse)).find_map(|e| e.1.downcast_ref().cloned());
    known.unwrap_or_else(|| {
        let made = make();
        let mut plans = plans();
        plans.truncate(KEPT - 1);
        plans.insert(0, ((length, inverse), Box::new(made.clone())));
        made
    })
}

/// Shares out `count` tasks of `points` each, giving each thread `room` zeroed complex numbers.
fn each(
    count: usize,
    points: usize,
    room: usize,
    work: impl Fn(&mut Tasks<'_>, &mut [Complex32]) -> Result<()> + Sync,
) -> Result<()> {
    share(count, count * points * 6, &|tasks| {
        let mut memory = Workspace::new(room * SIZE)?;
        // SAFETY: the workspace has that room, and is zeroed before it is read.
        work(tasks, unsafe {
            memory.address().ptr::<Complex32>().write_bytes(0, room);
            memory.address().slice_mut(0, room)
        })
    })
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn transform(fft: &Fft, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let (input, output) = (&launch.inputs[0], &launch.outputs[0]);
    let spectrum = if fft.inverse { &input.layout } else { &output.layout };
    let (rank, points) = (spectrum.shape.len(), spectrum.size());
    let (length, lines) = (fft.lengths[fft.lengths.len() - 1], points / spectrum.shape[rank - 1]);
    let (mut from, out) = (Address::of(input), Address::of(output));
    let ends_real = fft.real && fft.inverse;
    let to = if ends_real && fft.lengths.len() > 1 { Address::lent(scratch, points, SIZE)? } else { out };
    // SAFETY: `from` and `to` are contiguous arrays of the spectrum's shape, or of the signal's.
    unsafe {
        if fft.real && !fft.inverse {
            real_forward(from, to, lines, length)?;
            from = to;
        }
        for axis in (rank - fft.lengths.len()..rank - usize::from(fft.real)).rev() {
            let inner = spectrum.shape[axis + 1..].iter().product();
            complex(
                from,
                to,
                [points / inner / spectrum.shape[axis], spectrum.shape[axis], inner],
                fft.inverse,
            )?;
            from = to;
        }
        if ends_real { real_inverse(from, out, lines, length) } else { Ok(()) }
    }
}

/// Transforms the middle axis; `from` may be `to`.
unsafe fn complex(
    from: Address,
    to: Address,
    [outer, length, inner]: [usize; 3],
    inverse: bool,
) -> Result<()> {
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let fft: Arc<dyn rustfft::Fft<f32>> =
        plan(length, inverse, || FftPlanner::new().plan_fft(length, direction));
    let spare = fft.get_inplace_scratch_len().max(fft.get_immutable_scratch_len());
    if inner == 1 {
        let batch = (4096 / length).clamp(1, outer);
        return each(outer.div_ceil(batch), batch * length, spare, |tasks, spare| {
            for first in tasks.map(|task| task * batch) {
                let (start, count) = (first * length, batch.min(outer - first) * length);
                // SAFETY: these lines are in bounds and this thread's.
                unsafe {
                    if from == to {
                        fft.process_with_scratch(to.slice_mut(start, count), spare);
                    } else {
                        fft.process_immutable_with_scratch(
                            from.slice(start, count),
                            to.slice_mut(start, count),
                            spare,
                        );
                    }
                }
            }
            Ok(())
        });
    }
    let width = (4096 / length).max(16).min(inner);
    let blocks = inner.div_ceil(width);
    // Long lines are kept a cache line apart, so that they do not compete for the same cache sets.
    let (pitch, together) = if length < 256 { (length, width) } else { (length + 8, 1) };
    each(outer * blocks, width * length, width * pitch + spare, |tasks, room| {
        let (lines, spare) = room.split_at_mut(width * pitch);
        for task in tasks {
            let (left, top) = (task % blocks * width, task / blocks * length);
            let count = width.min(inner - left);
            let columns = |start: Address| Grid::rows(start, inner).from(top, left, SIZE).transposed();
            // SAFETY: these columns are in bounds and this thread's, and fit its lines.
            unsafe {
                copy_grid(
                    columns(from),
                    Grid::rows(Address::new(lines.as_mut_ptr()), pitch),
                    count,
                    length,
                    SIZE,
                );
                for lines in lines[..count * pitch].chunks_mut(together * pitch) {
                    let used = lines.len() / pitch * length;
                    fft.process_with_scratch(&mut lines[..used], spare);
                }
                copy_grid(Grid::rows(Address::new(lines.as_ptr()), pitch), columns(to), count, length, SIZE);
            }
        }
        Ok(())
    })
}

/// Real transforms of twice `half` points, whose pairs are taken for complex numbers.
unsafe fn halved(from: Address, to: Address, lines: usize, half: usize, inverse: bool) -> Result<()> {
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let (fft, shares): (Arc<dyn rustfft::Fft<f32>>, Arc<[Complex32]>) = plan(half, inverse, || {
        let share = |term: usize| {
            let (sine, cosine) = (std::f64::consts::PI * term as f64 / half as f64).sin_cos();
            let share = Complex32::new((0.5 - 0.5 * sine) as f32, (-0.5 * cosine) as f32);
            if inverse { 2.0 * share.conj() } else { share }
        };
        (FftPlanner::new().plan_fft(half, direction), (1..half).map(share).collect())
    });
    let (batch, spare) = (
        (2048 / half).clamp(1, lines),
        fft.get_immutable_scratch_len().max(fft.get_outofplace_scratch_len()),
    );
    each(lines.div_ceil(batch), batch * half, half + spare, |tasks, room| {
        let (paired, spare) = room.split_at_mut(half);
        for line in tasks.flat_map(|task| task * batch..lines.min((task + 1) * batch)) {
            // SAFETY: the line is in bounds and this thread's.
            unsafe {
                if inverse {
                    let spectrum = from.slice::<Complex32>(line * (half + 1), half + 1);
                    paired[0] = Complex32::new(
                        spectrum[0].re + spectrum[half].re,
                        spectrum[0].re - spectrum[half].re,
                    );
                    untangle(&spectrum[1..half], &shares, 2.0, &mut paired[1..]);
                    fft.process_outofplace_with_scratch(paired, to.slice_mut(line * half, half), spare);
                } else {
                    let spectrum = to.slice_mut::<Complex32>(line * (half + 1), half + 1);
                    fft.process_immutable_with_scratch(from.slice(line * half, half), paired, spare);
                    (spectrum[0], spectrum[half]) =
                        ((paired[0].re + paired[0].im).into(), (paired[0].re - paired[0].im).into());
                    untangle(&paired[1..], &shares, 1.0, &mut spectrum[1..half]);
                }
            }
        }
        Ok(())
    })
}

/// Goes between the spectrum of the pairs and that of the signal: each term takes its share of `whole` from the
/// term at its place, and the rest from the conjugate of its mirror image.
fn untangle(terms: &[Complex32], shares: &[Complex32], whole: f32, out: &mut [Complex32]) {
    // Reversed in a pass of its own, since the compiler does not vectorise the two together.
    let mirrored = Grid { start: Address::new(&raw const terms[terms.len() - 1]), down: 0, across: -1 };
    vectorized(
        #[inline(always)]
        || {
            for (place, out) in out[..terms.len()].iter_mut().enumerate() {
                // SAFETY: there are as many terms.
                *out = bytemuck::cast(unsafe { mirrored.at::<u64>(0, place).read_unaligned() });
            }
            for ((out, term), share) in out.iter_mut().zip(terms).zip(shares) {
                *out = out.conj() * whole + share * (term - out.conj());
            }
        },
    );
}

unsafe fn real_forward(from: Address, to: Address, lines: usize, length: usize) -> Result<()> {
    if length.is_multiple_of(2) && length >= HALVED_FROM {
        // SAFETY: the caller's promise.
        return unsafe { halved(from, to, lines, length / 2, false) };
    }
    let fft = plan(length, false, || RealFftPlanner::<f32>::new().plan_fft_forward(length));
    let (terms, batch) = (length / 2 + 1, (4096 / length).clamp(1, lines));
    each(lines.div_ceil(batch), batch * terms, terms + fft.get_scratch_len(), |tasks, room| {
        let (copy, spare) = room.split_at_mut(terms);
        let copy = &mut bytemuck::cast_slice_mut(copy)[..length];
        tasks.flat_map(|task| task * batch..lines.min((task + 1) * batch)).try_for_each(|line| {
            // SAFETY: the line is in bounds and this thread's.
            let (signal, spectrum) =
                unsafe { (from.slice(line * length, length), to.slice_mut(line * terms, terms)) };
            copy.copy_from_slice(signal);
            fft.process_with_scratch(copy, spectrum, spare).map_err(|cause| error!(Runtime, "[fft] {cause}"))
        })
    })
}

unsafe fn real_inverse(from: Address, to: Address, lines: usize, length: usize) -> Result<()> {
    if length.is_multiple_of(2) && length >= HALVED_FROM {
        // SAFETY: the caller's promise.
        return unsafe { halved(from, to, lines, length / 2, true) };
    }
    let fft = plan(length, true, || RealFftPlanner::<f32>::new().plan_fft_inverse(length));
    let (terms, batch) = (length / 2 + 1, (4096 / length).clamp(1, lines));
    each(lines.div_ceil(batch), batch * terms, terms + fft.get_scratch_len(), |tasks, room| {
        let (copy, spare) = room.split_at_mut(terms);
        tasks.flat_map(|task| task * batch..lines.min((task + 1) * batch)).try_for_each(|line| {
            // SAFETY: the line is in bounds and this thread's.
            let (spectrum, signal) =
                unsafe { (from.slice(line * terms, terms), to.slice_mut(line * length, length)) };
            copy.copy_from_slice(spectrum);
            copy[0].im = 0.0;
            if length.is_multiple_of(2) {
                copy[terms - 1].im = 0.0;
            }
            fft.process_with_scratch(copy, signal, spare).map_err(|cause| error!(Runtime, "[fft] {cause}"))
        })
    })
}
