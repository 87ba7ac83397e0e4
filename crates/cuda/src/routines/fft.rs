//! Fourier transforms through cuFFT.

use std::ptr::null;
use std::sync::Arc;

use unipool_codegen::{KernelCache, temporary};
use unipool_ir::{Dtype, Fft, Layout, Result, Shape, error};
use unipool_runtime::Operand;

use crate::arguments;
use crate::driver::{Address, Handle, for_this_machine};
use crate::launcher::Launcher;
use crate::library::functions;
use crate::memory::address;
use crate::source::{File, Module};

functions! {
    struct Cufft in for_this_machine(&["libcufft.so.12", "libcufft.so.11"]), after ["libnvJitLink.so"];
    fn cufftCreate(*mut i32) -> i32;
    fn cufftDestroy(i32) -> i32;
    fn cufftSetAutoAllocation(i32, i32) -> i32;
    fn cufftMakePlanMany64(i32, i32, *const usize, *const usize, usize, usize, *const usize, usize, usize, i32, usize, *mut usize) -> i32;
    fn cufftSetStream(i32, Handle) -> i32;
    fn cufftSetWorkArea(i32, Address) -> i32;
    fn cufftExecC2C(i32, Address, Address, i32) -> i32;
    fn cufftExecR2C(i32, Address, Address) -> i32;
    fn cufftExecC2R(i32, Address, Address) -> i32;
}

/// The most axes that one plan transforms.
const MOST_AXES: usize = 3;

/// `cufftType`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Complex = 41,
    FromReal = 42,
    ToReal = 44,
}

struct Plan {
    cufft: &'static Cufft,
    handle: i32,
    workspace: usize,
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the plan is ours, and freeing its tables waits for the device.
        unsafe { (self.cufft.cufftDestroy)(self.handle) };
    }
}

/// By kind, lengths and batch.
pub(super) struct Plans(KernelCache<(Kind, Shape, usize), Arc<Plan>>);

impl Default for Plans {
    fn default() -> Self {
        Self(KernelCache::bounded(256))
    }
}

pub(super) fn is_available() -> bool {
    Cufft::get().is_ok()
}

fn check(status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        2 => Err(error!(Memory, "[fft] Out of GPU memory for cuFFT.")),
        _ => Err(error!(Runtime, "[fft] cuFFT failed with status {status}.")),
    }
}

pub(super) fn transform(on: Launcher, fft: &Fft, input: &Operand, output: &Operand) -> Result<()> {
    let (&last, leading) = fft.lengths.split_last().expect("a transform has an axis");
    let copied = |from: &Operand| {
        let copy = temporary(on.scratch, Dtype::C64, &from.layout.shape)?;
        on.copy(from, &copy).map(|()| copy)
    };
    let mut lengths: Shape = leading.iter().copied().chain([last]).filter(|&length| length > 1).collect();
    if lengths.is_empty() {
        return on.copy(input, output);
    }
    if fft.real && last == 1 {
        // The one term of such an axis is its one element, so this is a complex transform.
        let spectrum = copied(input)?;
        transform(on, &Fft { real: false, ..fft.clone() }, &spectrum, &spectrum)?;
        return on.copy(&spectrum, output);
    }
    let outer: Shape = lengths.drain(..lengths.len().saturating_sub(MOST_AXES)).collect();
    let terms = if fft.real { last / 2 + 1 } else { lengths[lengths.len() - 1] };
    let inner = lengths[..lengths.len() - 1].iter().product::<usize>() * terms;
    match (fft.real, fft.inverse) {
        (true, true) => {
            // cuFFT overwrites the input of this kind.
            let spectrum = copied(input)?;
            transform_outer(on, &outer, inner, true, &spectrum)?;
            let length = |back: usize| lengths.len().checked_sub(back).map_or(1, |axis| lengths[axis]);
            let ends = 2 - last % 2;
            let count = spectrum.layout.size() / terms * ends;
            let arguments = arguments::Hermitian {
                spectrum: address(&spectrum),
                rows: length(3),
                columns: length(2),
                length: terms,
                ends,
                count,
            };
            on.threads(&Module::new(File::Fft, []), c"make_hermitian", count, &arguments)?;
            return execute(on, Kind::ToReal, true, &lengths, &spectrum, output);
        }
        (true, false) if !address(input).is_multiple_of(8) => {
            let aligned = temporary(on.scratch, Dtype::F32, &input.layout.shape)?;
            on.copy(input, &aligned)?;
            execute(on, Kind::FromReal, false, &lengths, &aligned, output)?;
        }
        (true, false) => execute(on, Kind::FromReal, false, &lengths, input, output)?,
        (false, inverse) => execute(on, Kind::Complex, inverse, &lengths, input, output)?,
    }
    transform_outer(on, &outer, inner, fft.inverse, output)
}

/// Transforms `[.., ..outer, inner]` in place along the axes that one plan had no room for.
fn transform_outer(
    on: Launcher,
    outer: &[usize],
    mut inner: usize,
    inverse: bool,
    array: &Operand,
) -> Result<()> {
    for &length in outer.iter().rev() {
        let layout =
            Layout::contiguous(&[array.layout.size() / (length * inner), length, inner]).pick([0, 2, 1]);
        let turned = Operand { layout: Layout { offset: array.layout.offset, ..layout }, ..*array };
        let lines = temporary(on.scratch, Dtype::C64, &turned.layout.shape)?;
        on.copy(&turned, &lines)?;
        execute(on, Kind::Complex, inverse, &[length], &lines, &lines)?;
        on.copy(&lines, &turned)?;
        inner *= length;
    }
    Ok(())
}

fn execute(
    on: Launcher,
    kind: Kind,
    inverse: bool,
    lengths: &[usize],
    input: &Operand,
    output: &Operand,
) -> Result<()> {
    let (cufft, stream) = (Cufft::get()?, on.stream());
    let signal = if kind == Kind::ToReal { output } else { input };
    let batch = signal.layout.size() / lengths.iter().product::<usize>();
    let plan = on.vendors.cufft.0.get(&(kind, lengths.into(), batch), || {
        let (mut handle, rank) = (0, lengths.len() as i32);
        // SAFETY: there are `rank` lengths, and null stands for contiguous arrays.
        unsafe {
            check((cufft.cufftCreate)(&mut handle))?;
            let mut plan = Plan { cufft, handle, workspace: 0 };
            check((cufft.cufftSetAutoAllocation)(handle, 0))?;
            check((cufft.cufftMakePlanMany64)(
                handle,
                rank,
                lengths.as_ptr(),
                null(),
                1,
                0,
                null(),
                1,
                0,
                kind as i32,
                batch,
                &mut plan.workspace,
            ))?;
            check((cufft.cufftSetStream)(handle, stream)).map(|()| Arc::new(plan))
        }
    })?;
    let (from, to) = (address(input), address(output));
    let workspace = on.workspace(plan.workspace)?;
    // SAFETY: the plan describes these operands, and the workspace is as large as it asked.
    unsafe {
        check((cufft.cufftSetWorkArea)(plan.handle, workspace))?;
        check(match kind {
            Kind::Complex => (cufft.cufftExecC2C)(plan.handle, from, to, if inverse { 1 } else { -1 }),
            Kind::FromReal => (cufft.cufftExecR2C)(plan.handle, from, to),
            Kind::ToReal => (cufft.cufftExecC2R)(plan.handle, from, to),
        })
    }
}
