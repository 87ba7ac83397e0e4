//! What the tests share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use unipool::{Array, Device, Dtype, Result, ops};

/// Keeps other tests off the process-wide counters and settings.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The GPU, whose absence is a failure under `UNIPOOL_TEST_STRICT=1`.
pub fn gpu() -> Option<Device> {
    let found = unipool::gpu_info();
    if let Err(cause) = &found {
        assert!(std::env::var("UNIPOOL_TEST_STRICT").as_deref() != Ok("1"), "{cause}");
        eprintln!("skipping the GPU: {cause}");
    }
    found.ok().map(|_| Device::Gpu)
}

pub fn devices() -> Vec<Device> {
    [Device::Cpu].into_iter().chain(gpu()).collect()
}

pub fn on_each_device(test: impl Fn() -> Result<()>) -> Result<()> {
    let _alone = alone();
    devices().into_iter().try_for_each(|device| device.run(&test))
}

pub fn floats(values: &[f32]) -> Array {
    Array::from_slice(values, &[values.len()]).unwrap()
}

pub fn values(array: &Array) -> Vec<f32> {
    ops::astype(array, Dtype::F32).unwrap().to_vec().unwrap()
}

/// SplitMix64, so that a failure can be repeated from its seed.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}
