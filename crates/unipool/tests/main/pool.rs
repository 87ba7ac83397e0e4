//! What the counters show: copies, kernels and allocations.

use unipool::pool::{self, CopyCause, StorageMode};
use unipool::{Array, Device, Dtype, Result, async_eval, ops};

use crate::support::{alone, gpu, on_each_device};

const LENGTH: usize = 1 << 20;
const BYTES: u64 = 4 * LENGTH as u64;

/// The whole arrays that are uploaded and downloaded while the processors take turns summing one.
fn transfers(mode: StorageMode, born_on: Device) -> Result<(u64, u64)> {
    let ones = born_on.run(|| pool::with_storage_mode(&ops::ones(&[LENGTH], Dtype::F32)?, mode))?;
    assert_eq!(pool::storage_mode(&ones)?, mode);
    pool::reset_stats();
    for device in [Device::Gpu, Device::Cpu].repeat(3) {
        assert_eq!(device.run(|| ops::sum(&ones, .., false))?.item::<u32>()?, LENGTH as u32);
    }
    Ok([CopyCause::Upload, CopyCause::Download].map(|cause| pool::stats().copied_for(cause) / BYTES).into())
}

#[test]
fn each_storage_mode_copies_what_it_promises() -> Result<()> {
    let _alone = alone();
    if gpu().is_some() {
        assert_eq!(transfers(StorageMode::Shared, Device::Cpu)?, (0, 0));
        assert_eq!(transfers(StorageMode::Shared, Device::Gpu)?, (0, 0));
        assert_eq!(transfers(StorageMode::Managed, Device::Cpu)?, (1, 0));
        assert_eq!(transfers(StorageMode::Managed, Device::Gpu)?, (0, 1));
        assert_eq!(transfers(StorageMode::Private, Device::Cpu)?, (1, 3));
        assert_eq!(transfers(StorageMode::Private, Device::Gpu)?, (0, 3));
    }
    Ok(())
}

#[test]
fn second_copies_go_under_memory_pressure() -> Result<()> {
    let _alone = alone();
    let Some(gpu) = gpu() else { return Ok(()) };
    let ones = || pool::with_storage_mode(&ops::ones(&[LENGTH], Dtype::F32)?, StorageMode::Managed);
    let total = |array: &Array| gpu.run(|| ops::sum(array, .., false))?.item::<u32>();
    let arrays = (0..8).map(|_| Device::Cpu.run(ones)).collect::<Result<Vec<_>>>()?;
    unipool::eval(&arrays)?;
    pool::clear_cache();
    let limit = pool::active_memory() + 3 * BYTES as usize;
    let before = pool::set_memory_limit(limit);
    let totals: Result<Vec<u32>> = arrays.iter().chain(&arrays).map(total).collect();
    pool::set_memory_limit(before);
    assert_eq!(totals?, [LENGTH as u32; 16]);
    assert!(pool::active_memory() <= limit);
    Ok(())
}

#[test]
fn freed_memory_is_cached_within_the_limit() -> Result<()> {
    on_each_device(|| {
        pool::clear_cache();
        let (before, limit) = (pool::active_memory(), pool::set_cache_limit(2 * BYTES as usize));
        let arrays = (0..4).map(|_| ops::ones(&[LENGTH], Dtype::F32)).collect::<Result<Vec<_>>>()?;
        unipool::eval(&arrays)?;
        assert_eq!(pool::active_memory() - before, 4 * BYTES as usize);
        drop(arrays);
        assert_eq!((pool::active_memory(), pool::cache_memory()), (before, 2 * BYTES as usize));
        pool::set_cache_limit(limit);
        Ok(())
    })
}

#[test]
fn an_update_is_in_place_even_with_work_in_flight() -> Result<()> {
    on_each_device(|| {
        let mut cache = ops::zeros(&[1024, 1024], Dtype::F32)?;
        cache.eval()?;
        pool::reset_stats();
        let mut totals = Vec::new();
        for row in 0..20 {
            cache = ops::assign(&cache, &[row.into()], 1)?;
            totals.push(ops::sum(&ops::index(&cache, &[(..row + 1).into()])?, .., false)?);
            async_eval(totals.last())?;
        }
        for (total, rows) in totals.iter().zip(1..) {
            assert_eq!(total.item::<i32>()?, rows * 1024);
        }
        assert!(pool::stats().allocated_bytes < BYTES);
        Ok(())
    })
}

#[test]
fn an_update_leaves_other_holders_alone() -> Result<()> {
    on_each_device(|| {
        let mut whole = ops::zeros(&[4], Dtype::I32)?;
        let part = ops::index(&whole, &[(..2).into()])?;
        part.eval()?;
        whole = ops::assign(&whole, &[0.into()], 1)?;
        assert_eq!((whole.to_vec::<i32>()?, part.to_vec::<i32>()?), (vec![1, 0, 0, 0], vec![0, 0]));
        Ok(())
    })
}
