//! Laziness, ordering between streams, and failures.

use std::sync::mpsc;

use unipool::{
    Array, Device, Dtype, ErrorKind, Result, Stream, async_eval, default_device, eval, new_stream, ops, pool,
    synchronize,
};

use crate::support::{alone, devices, floats, on_each_device, values};

#[test]
fn nothing_runs_until_a_value_is_asked_for() -> Result<()> {
    on_each_device(|| {
        let x = floats(&[1.0, 2.0]);
        pool::reset_stats();
        let (unused, doubled) = (ops::exp(&x)?, &x * 2);
        synchronize(Stream::current()?)?;
        assert_eq!(pool::stats().kernels, 0);
        assert_eq!(doubled.to_string(), "array([2, 4], dtype=float32)");
        assert_eq!(pool::stats().kernels, 1);
        assert!(!unused.is_scheduled());
        Ok(())
    })
}

#[test]
fn a_held_stream_delays_only_what_depends_on_it() -> Result<()> {
    let _alone = alone();
    for (slow, fast) in
        devices().into_iter().flat_map(|slow| devices().into_iter().map(move |fast| (slow, fast)))
    {
        let (held, free, follower) = (new_stream(slow)?, new_stream(fast)?, new_stream(fast)?);
        let ((release, gate), (report, progress)) = (mpsc::channel::<()>(), mpsc::channel());
        held.enqueue(move || _ = gate.recv())?;
        let x = floats(&[1.0, 2.0]);
        let late = held.run(|| &x + 1);
        let later = follower.run(|| &late * 2);
        async_eval([&later])?;
        follower.enqueue(move || _ = report.send(()))?;
        assert_eq!(free.run(|| values(&(&x * 3))), [3.0, 6.0]);
        assert!(progress.try_recv().is_err());
        drop(release);
        assert_eq!(later.to_vec::<f32>()?, [4.0, 6.0]);
        assert!(progress.recv().is_ok());
    }
    Ok(())
}

#[test]
fn a_scope_restores_the_defaults() -> Result<()> {
    let _alone = alone();
    let (before, stream) = (Stream::current()?, new_stream(Device::Cpu)?);
    assert_eq!(stream.run(|| (Stream::current().unwrap(), default_device().unwrap())), (stream, Device::Cpu));
    assert_eq!(Stream::current()?, before);
    Ok(())
}

#[test]
fn a_failure_is_permanent_inherited_and_contained() -> Result<()> {
    on_each_device(|| {
        let x = floats(&[1.0, 2.0]);
        let failed = ops::take(&x, &Array::from_slice(&[2], &[1])?, None)?;
        let (heir, bystander) = (Device::Cpu.run(|| ops::add(&failed + 1, 1))?, &x + 1);
        assert_eq!(eval([&heir, &bystander]).unwrap_err().kind(), ErrorKind::Index);
        for array in [&failed, &heir, &(&failed * 2)] {
            assert_eq!(array.to_vec::<f32>().unwrap_err().kind(), ErrorKind::Index);
        }
        assert_eq!(values(&bystander), [2.0, 3.0]);
        Ok(())
    })
}

#[test]
fn a_failure_spares_what_only_shares_its_kernel() -> Result<()> {
    on_each_device(|| {
        for known_beforehand in [false, true] {
            let x = floats(&[1.0, 2.0]);
            let failed = ops::take(&x, &Array::from_slice(&[0, 2], &[2])?, None)?;
            assert!(!known_beforehand || failed.eval().is_err());
            let doubled = &x * 2;
            assert_eq!((&doubled + &failed).eval().unwrap_err().kind(), ErrorKind::Index);
            assert_eq!(values(&doubled), [2.0, 4.0]);
        }
        Ok(())
    })
}

#[test]
fn streams_that_mirror_the_same_arrays_do_not_deadlock() -> Result<()> {
    let _alone = alone();
    let streams = devices().repeat(2).into_iter().map(new_stream).collect::<Result<Vec<_>>>()?;
    for _ in 0..100 {
        let managed = || pool::with_storage_mode(&floats(&[1.0; 4096]), pool::StorageMode::Managed);
        let pair = [Device::Cpu.run(managed)?, Device::Cpu.run(managed)?];
        eval(&pair)?;
        let sum = |turn: usize| streams[turn].run(|| &pair[turn / 2 % 2] + &pair[1 - turn / 2 % 2]);
        let sums: Vec<Array> = (0..streams.len()).map(sum).collect();
        eval(&sums)?;
        assert!(sums.iter().all(|sum| values(sum) == [2.0; 4096]));
    }
    Ok(())
}

#[test]
fn the_library_works_after_a_failed_allocation() -> Result<()> {
    on_each_device(|| {
        assert_eq!(ops::ones(&[1 << 46], Dtype::F32)?.eval().unwrap_err().kind(), ErrorKind::Memory);
        assert_eq!(values(&ops::ones(&[2], Dtype::F32)?), [1.0, 1.0]);
        Ok(())
    })
}

#[test]
fn bad_shapes_fail_at_the_call_and_name_the_operation() {
    let error = ops::add(floats(&[1.0; 2]), floats(&[1.0; 3])).unwrap_err();
    assert_eq!(error.to_string(), "[add] Shapes (2) and (3) cannot be broadcast.");
}

#[test]
fn a_transposition_can_be_undone_while_another_thread_plans_it() -> Result<()> {
    let _alone = alone();
    for delay in (0..40).map(|turn| std::time::Duration::from_micros(50 * turn)) {
        let turned = Device::Cpu.run(|| {
            let start = Array::from_slice(&[0, 1], &[1, 2])?;
            ops::transpose(&(0..5000).fold(start, |x, _| x + 1), ..)
        })?;
        let undone = std::thread::scope(|scope| {
            scope.spawn(|| turned.eval());
            std::thread::sleep(delay);
            ops::transpose(&turned, ..)
        })?;
        assert_eq!(undone.to_vec::<i32>()?, [5000, 5001]);
    }
    Ok(())
}
