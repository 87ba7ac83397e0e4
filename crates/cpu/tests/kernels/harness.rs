//! Host arrays with any layout, a seeded generator, and a way to launch a kernel on them.

use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Mutex;

use unipool_ir::{Dtype, Kernel, Layout, Result, Scalar};
use unipool_runtime::{Launch, Memo, Memory, Operand, Scratch};

/// The seeds of `count` random cases, or of a fifth as many on an emulated processor.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    0..if std::env::var_os("UNIPOOL_TEST_EMULATED").is_some() { count / 5 } else { count }
}

pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 ^ self.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// A layout of `shape` with its axes in any order, perhaps with gaps or reversed.
    pub fn layout(&mut self, shape: &[usize]) -> Layout {
        let mut layout = Layout::contiguous(shape);
        if self.below(2) == 0 {
            return layout;
        }
        let (mut axes, mut step): (Vec<_>, _) = ((0..shape.len()).collect(), 1);
        while !axes.is_empty() {
            let axis = axes.swap_remove(self.below(axes.len()));
            let factor: isize = self.pick(&[1, 1, 1, 1, 2, -1]);
            layout.strides[axis] = step * factor;
            layout.offset += if factor < 0 { step as usize * (shape[axis] - 1) } else { 0 };
            step *= factor.abs() * shape[axis] as isize;
        }
        layout
    }

    /// Indices below `limit`, in order or not, with any layout and perhaps broadcast.
    pub fn indices(&mut self, shape: &[usize], limit: usize) -> Host {
        let own: Vec<usize> = shape.iter().map(|&length| self.pick(&[1, length, length, length])).collect();
        let mut values: Vec<u32> = (0..own.iter().product()).map(|_| self.below(limit) as u32).collect();
        if self.below(2) == 0 {
            values.sort_unstable();
        }
        Host::filled(self.layout(&own), Dtype::U32, |at| values[at].into()).broadcast(shape)
    }
}

struct Bytes(NonNull<[u64]>);

// SAFETY: it owns its allocation, which only launches and constructors write.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn new(bytes: usize) -> Self {
        Self(NonNull::from(Vec::leak(vec![0x7b7b_7b7b_7b7b_7b7b; bytes.div_ceil(8)])))
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: it was leaked in `new`, with no spare capacity.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Memory for Bytes {
    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.0.cast())
    }
}

#[derive(Default)]
#[allow(clippy::vec_box, reason = "lent memory must not move")]
struct Lender(Mutex<Vec<Box<Bytes>>>);

impl Scratch for Lender {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let mut lent = self.0.lock().unwrap();
        lent.push(Box::new(Bytes::new(bytes)));
        // SAFETY: the box lives as long as `self`.
        Ok(unsafe { &*std::ptr::from_ref::<Bytes>(lent.last().unwrap()) })
    }
}

/// A clone is the same memory.
#[derive(Clone)]
pub struct Host {
    bytes: Rc<Bytes>,
    pub dtype: Dtype,
    pub layout: Layout,
}

impl Host {
    pub fn new(layout: Layout, dtype: Dtype) -> Self {
        Self { bytes: Rc::new(Bytes::new(layout.span().end * dtype.size())), dtype, layout }
    }

    pub fn filled(layout: Layout, dtype: Dtype, mut value: impl FnMut(usize) -> Scalar) -> Self {
        let host = Self::new(layout, dtype);
        // SAFETY: nothing else can reach the new allocation.
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(unsafe { &mut *host.bytes.0.as_ptr() });
        for position in 0..host.layout.size() {
            let bits = value(position).cast(dtype).bits().to_le_bytes();
            let at = host.layout.locate(position) * dtype.size();
            bytes[at..][..dtype.size()].copy_from_slice(&bits[..dtype.size()]);
        }
        host
    }

    /// The elements in row-major order.
    pub fn values(&self) -> Vec<Scalar> {
        // SAFETY: launches have ended by the time that they return.
        let bytes: &[u8] = bytemuck::cast_slice(unsafe { self.bytes.0.as_ref() });
        let size = self.dtype.size();
        let read =
            |position| Scalar::from_bytes(self.dtype, &bytes[self.layout.locate(position) * size..][..size]);
        (0..self.layout.size()).map(read).collect()
    }

    pub fn numbers(&self) -> Vec<f64> {
        self.values().into_iter().map(Scalar::to_f64).collect()
    }

    pub fn broadcast(mut self, shape: &[usize]) -> Self {
        self.layout = self.layout.broadcast(shape);
        self
    }
}

/// Copies of `hosts` that are parts of one memory.
pub fn in_one_slab(hosts: &[Host]) -> Vec<Host> {
    let bytes = |host: &Host| 8 * host.bytes.0.len();
    let room = |host: &Host| bytes(host).next_multiple_of(256);
    let slab = Rc::new(Bytes::new(256 + hosts.iter().map(room).sum::<usize>()));
    let mut start = 256;
    let moved = |host: &Host| {
        // SAFETY: the slab has room for all of them, and no launch is running.
        unsafe { slab.0.cast::<u8>().add(start).copy_from(host.bytes.0.cast(), bytes(host)) };
        let layout = Layout { offset: host.layout.offset + start / host.dtype.size(), ..host.layout.clone() };
        start += room(host);
        Host { bytes: slab.clone(), dtype: host.dtype, layout }
    };
    hosts.iter().map(moved).collect()
}

pub fn launch(kernel: Kernel, inputs: &[Host], outputs: &mut [Host]) -> Result<()> {
    launch_with(&kernel, inputs, outputs, None)
}

/// Launches a kernel, and replays it on copies of its operands in a slab, where it must give the same bits.
pub fn launch_and_replay(kernel: Kernel, inputs: &[Host], outputs: &mut [Host]) -> Result<()> {
    let memo = Memo::default();
    let slab = in_one_slab(&[inputs, outputs].concat());
    launch_with(&kernel, inputs, outputs, Some(&memo))?;
    let (moved_inputs, moved_outputs) = slab.split_at(inputs.len());
    launch_with(&kernel, moved_inputs, moved_outputs, Some(&memo))?;
    let bits = |host: &Host| host.values().into_iter().map(Scalar::bits);
    assert!(outputs.iter().flat_map(bits).eq(moved_outputs.iter().flat_map(bits)), "replay of {kernel:?}");
    Ok(())
}

fn launch_with(kernel: &Kernel, inputs: &[Host], outputs: &[Host], memo: Option<&Memo>) -> Result<()> {
    fn operands(hosts: &[Host]) -> Vec<Operand<'_>> {
        hosts
            .iter()
            .map(|h| Operand { memory: &*h.bytes, dtype: h.dtype, layout: h.layout.clone() })
            .collect()
    }
    let (inputs, outputs) = (operands(inputs), operands(outputs));
    let launch = Launch { memo, ..Launch::new(kernel, &inputs, &outputs) };
    // SAFETY: each layout lies within its memory, and the tests give kernels the shapes they want.
    unsafe { unipool_cpu::run(launch, &Lender::default()) }
}
