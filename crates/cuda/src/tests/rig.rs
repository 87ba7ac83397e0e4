//! A queue on the GPU, with random operands for it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use unipool_ir::{Dtype, Format, Fused, Kernel, Layout, Mode, Result, Scalar};
use unipool_runtime::{Backend, Launch, Memory, Operand, Queue, Scratch, Visibility};

/// Its memory is never freed.
pub(super) struct Rig {
    pub gpu: Arc<dyn Backend>,
    pub queue: Mutex<Box<dyn Queue>>,
    state: Mutex<u64>,
}

impl Scratch for Rig {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        Ok(Box::leak(self.gpu.allocate(bytes.next_multiple_of(64), Visibility::Private)?))
    }
}

impl Rig {
    pub(super) fn new() -> Option<Self> {
        super::find_libraries();
        let gpu = crate::open().inspect_err(|cause| eprintln!("skipped: {cause}")).ok()?;
        Some(Self { queue: Mutex::new(gpu.queue().unwrap()), gpu, state: Mutex::new(0x9e37_79b9_7f4a_7c15) })
    }

    /// A contiguous array that starts `offset` elements into its memory, each element made of a random word.
    pub(super) fn array(
        &self,
        dtype: Dtype,
        shape: &[usize],
        offset: usize,
        make: impl Fn(u32) -> f64,
    ) -> Operand<'_> {
        let layout = Layout { offset, ..Layout::contiguous(shape) };
        let mut state = self.state.lock();
        let element = |_| {
            *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let bits = Scalar::from_f64(make((*state >> 32) as u32), dtype).bits();
            bits.to_le_bytes().into_iter().take(dtype.size())
        };
        let bytes: Vec<u8> = (0..layout.span().end).flat_map(element).collect();
        let memory = self.allocate(bytes.len()).unwrap();
        self.queue.lock().upload(&bytes, memory).unwrap();
        Operand { memory, dtype, layout }
    }

    /// Numbers from `-reach` to `reach`, or truths.
    pub(super) fn uniform(&self, dtype: Dtype, shape: &[usize], offset: usize, reach: f64) -> Operand<'_> {
        let number = |word: u32| f64::from(word as i32) / f64::from(i32::MAX) * reach;
        self.array(dtype, shape, offset, |word| {
            if dtype == Dtype::Bool { f64::from(word % 2) } else { number(word) }
        })
    }

    /// The parts of a matrix whose products are about as large as its rows' elements.
    pub(super) fn weights(
        &self,
        dtype: Dtype,
        format: Option<Format>,
        [lines, depth]: [usize; 2],
    ) -> Vec<Operand<'_>> {
        let reach = (depth as f64).powf(-0.5);
        let Some(format) = format else { return vec![self.uniform(dtype, &[lines, depth], 0, reach)] };
        let groups = [lines, depth / format.group_size()];
        // Large E4M3 codes are left out, and with them NaN.
        let mask = if format.mode() == Mode::Mxfp8 { 0xbfbf_bfbf } else { !0 };
        let codes =
            self.array(Dtype::U32, &[lines, depth * format.bits() / 32], 0, |word| (word & mask).into());
        let bytes = |least: u32| self.array(Dtype::U8, &groups, 0, |word| (least + word % 3).into());
        match format.mode() {
            Mode::Affine => {
                let scales = self.uniform(dtype, &groups, 0, reach / f64::from(1 << format.bits()));
                vec![codes, scales, self.uniform(dtype, &groups, 0, reach)]
            }
            Mode::Nvfp4 => vec![codes, bytes(6)],
            _ => vec![codes, bytes(120)],
        }
    }

    pub(super) fn launch(&self, launch: Launch) {
        // SAFETY: the tests give kernels the operands that they want, and no memory is ever freed.
        let verdict = unsafe { self.queue.lock().launch(launch, self) }.unwrap();
        assert!(verdict.is_none());
    }

    pub(super) fn finish(&self) {
        let mut queue = self.queue.lock();
        assert!(queue.refusals().is_empty());
        queue.end_batch();
        assert!(queue.fence().unwrap().wait(Duration::from_secs(60)).unwrap());
    }

    pub(super) fn read(&self, operand: &Operand) -> Vec<f32> {
        let shape = &operand.layout.shape;
        let floats = [self.array(Dtype::F32, shape, 0, |_| f64::NAN)];
        let copy = Kernel::Fused(Fused::copy(shape, operand.dtype, Dtype::F32));
        self.launch(Launch::new(&copy, std::slice::from_ref(operand), &floats));
        self.finish();
        let mut values = vec![0.0; operand.layout.size()];
        self.gpu.download(floats[0].memory, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }
}
