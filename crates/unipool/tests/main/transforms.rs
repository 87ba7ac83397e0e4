//! Transforms over closures and trees. Each rule is checked against finite differences from Python.

use std::cell::Cell;
use std::collections::BTreeMap;

use unipool::transforms::{checkpoint, compile, compile_shapeless, grad, jvp, value_and_grad, vmap};
use unipool::{Array, Dtype, Result, ops, random};

use crate::support::{floats, on_each_device, values};

#[test]
fn gradients_have_the_structure_of_the_argument() -> Result<()> {
    on_each_device(|| {
        let parameters = BTreeMap::from([("weight", floats(&[2.0, 3.0])), ("bias", floats(&[1.0]))]);
        let loss =
            |p: &BTreeMap<&str, Array>| ops::sum(&(&p["weight"] * &p["weight"] + &p["bias"]), .., false);
        let (value, gradients) = value_and_grad(loss)(&parameters)?;
        assert_eq!(value.item::<f32>()?, 15.0);
        assert_eq!((values(&gradients["weight"]), values(&gradients["bias"])), (vec![4.0, 6.0], vec![2.0]));
        Ok(())
    })
}

#[test]
fn transforms_nest() -> Result<()> {
    on_each_device(|| {
        let cube = |x: &Array| Ok(x * x * x);
        let x = floats(&[1.0, 2.0]);
        assert_eq!(values(&compile(vmap(grad(grad(checkpoint(cube)))))(&x)?), [6.0, 12.0]);
        assert_eq!(values(&jvp(vmap(grad(compile(cube))), &x, &floats(&[1.0, 0.5]))?.1), [6.0, 6.0]);
        Ok(())
    })
}

#[test]
fn a_compiled_function_is_traced_once_for_each_signature() -> Result<()> {
    on_each_device(|| {
        let traces = Cell::new(0);
        let centred = |x: &Array| {
            traces.set(traces.get() + 1);
            ops::subtract(x, ops::mean(x, .., true)?)
        };
        let (shaped, shapeless) = (compile(centred), compile_shapeless(centred));
        for (function, expected) in [(&shaped as &dyn Fn(&Array) -> Result<Array>, 2), (&shapeless, 1)] {
            assert_eq!(values(&function(&floats(&[1.0, 3.0]))?), [-1.0, 1.0]);
            assert_eq!(values(&function(&floats(&[0.0, 4.0]))?), [-2.0, 2.0]);
            assert_eq!(values(&function(&floats(&[0.0, 3.0, 6.0]))?), [-3.0, 0.0, 3.0]);
            assert_eq!(traces.take(), expected);
        }
        Ok(())
    })
}

#[test]
fn a_compiled_function_draws_the_numbers_of_a_plain_one() -> Result<()> {
    on_each_device(|| {
        let draw = |(): &()| random::uniform(0, 1, &[3], Dtype::F32, None);
        let twice = |function: &dyn Fn(&()) -> Result<Array>| {
            random::seed(5)?;
            Ok::<_, unipool::Error>([values(&function(&())?), values(&function(&())?)])
        };
        let plain = twice(&draw)?;
        assert_ne!(plain[0], plain[1]);
        assert_eq!(twice(&compile(draw))?, plain);
        Ok(())
    })
}
