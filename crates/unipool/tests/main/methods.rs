//! Operations as methods, and `s!`.

use unipool::ops::{self, Index};
use unipool::{Array, Dtype, ErrorKind, Result, s};

use crate::support::{alone, values};

#[test]
fn subscripts_mean_what_numpy_means() -> Result<()> {
    let _alone = alone();
    let x = ops::arange(0, 6, 1, Dtype::F32)?;
    let (length, picks) = (x.size(), Array::from_slice(&[4, 0], &[2])?);
    let cases: [(&[Index], &[f32]); 13] = [
        (s![-1], &[5.0]),
        (s![length - 2], &[4.0]),
        (s![1..-3], &[1.0, 2.0]),
        (s![length - 2..], &[4.0, 5.0]),
        (s![..=1], &[0.0, 1.0]),
        (s![-2..=-1], &[4.0, 5.0]),
        (s![1..;2], &[1.0, 3.0, 5.0]),
        (s![4..1;-2,], &[4.0, 2.0]),
        (s![2..=0;-1], &[2.0, 1.0, 0.0]),
        (s![..=-2;-1], &[5.0, 4.0]),
        (s![4..=usize::MAX], &[4.0, 5.0]),
        (s![&picks], &[4.0, 0.0]),
        (s![..., x.greater(3)?], &[4.0, 5.0]),
    ];
    for (items, expected) in cases {
        assert_eq!(values(&x.index(items)?), expected, "{items:?}");
    }
    assert_eq!(x.index(s![])?.shape(), [6]);
    assert_eq!(x.index(s![Index::NewAxis, ..., Index::NewAxis])?.shape(), [1, 6, 1]);
    assert_eq!(x.index(s![usize::MAX]).unwrap_err().kind(), ErrorKind::Index);
    Ok(())
}

#[test]
fn methods_chain_and_return_errors() -> Result<()> {
    let _alone = alone();
    let x = ops::arange(0, 4, 1, Dtype::F32)?.reshape(&[2, 2])?;
    assert_eq!(x.matmul(&x)?.square()?.index(s![.., -1])?.sum(.., false)?.item::<f32>()?, 130.0);
    assert_eq!(values(&x.less(2)?.select(x.subtract(1)?, 7)?), [-1.0, 0.0, 7.0, 7.0]);
    assert!(x.add(x.reshape(&[4])?).is_err());
    Ok(())
}
