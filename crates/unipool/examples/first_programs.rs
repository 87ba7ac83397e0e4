//! Four short programs: a product, arrays without a location, two streams, and laziness.

use unipool::{Array, Device, Dtype, Result, default_device, pool, random, set_default_device};

fn main() -> Result<()> {
    // The GPU if there is one.
    let fastest = default_device()?;

    let x = random::normal(&[1024, 1024], Dtype::F32, None)?;
    let z = x.matmul(&x)?;
    z.eval()?;
    println!("{:?} {} {fastest}", z.shape(), z.dtype());

    set_default_device(Device::Cpu)?;
    let a = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4])?;
    set_default_device(fastest)?;
    let b = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4])?;
    println!("{}", &a + &b);

    // The second stream waits for the first by itself.
    let c = Device::Cpu.run(|| a.add(&b))?;
    let d = fastest.run(|| a.add(&c))?;
    println!("{d}");

    pool::reset_stats();
    let _never_asked_for = z.matmul(&z)?;
    let total = a.sum(.., false)?;
    println!("kernels before asking: {}", pool::stats().kernels);
    println!("{}", total.item::<f32>()?);
    println!("kernels after asking: {}", pool::stats().kernels);
    Ok(())
}
