//! Joins one rank's elements to another's. Integers wrap, and a maximum or minimum keeps any NaN.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use unipool_ir::{Complex32, Dtype};

use crate::channel::Span;
use crate::wire::Action;

/// Replaces each element of `into` by its sum, maximum or minimum with that of `other`.
///
/// # Safety
/// Both must be valid, apart and aligned for `dtype`, and nothing else may use `into` meanwhile.
pub(crate) unsafe fn fold(action: Action, dtype: Dtype, into: Span, other: Span) {
    assert_eq!(into.len, other.len, "operands of a fold are alike");
    macro_rules! elements {
        ($type:ty) => {{
            let count = into.len / size_of::<$type>();
            // SAFETY: the caller's promise; any bits are a value of these types.
            unsafe {
                (
                    std::slice::from_raw_parts_mut(into.start.cast::<$type>(), count),
                    std::slice::from_raw_parts(other.start.cast::<$type>(), count),
                )
            }
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            choose(action, elements!($type), <$type>::wrapping_add, |a, b| a > b, |_| false)
        };
    }
    match dtype {
        Dtype::Bool if action == Action::Min => each(elements!(u8), |a, b| u8::from(a != 0 && b != 0)),
        Dtype::Bool => each(elements!(u8), |a, b| u8::from(a | b != 0)),
        Dtype::U8 => integers!(u8),
        Dtype::U16 => integers!(u16),
        Dtype::U32 => integers!(u32),
        Dtype::U64 => integers!(u64),
        Dtype::I8 => integers!(i8),
        Dtype::I16 => integers!(i16),
        Dtype::I32 => integers!(i32),
        Dtype::I64 => integers!(i64),
        Dtype::F16 => halves::<f16>(action, elements!(f16)),
        Dtype::BF16 => halves::<bf16>(action, elements!(bf16)),
        Dtype::F32 => singles(action, elements!(f32)),
        Dtype::F64 => choose(action, elements!(f64), |a, b| a + b, |a, b| a > b, f64::is_nan),
        Dtype::C64 => {
            let is_greater = |a: Complex32, b: Complex32| (a.re, a.im) > (b.re, b.im);
            choose(
                action,
                elements!(Complex32),
                |a, b| a + b,
                is_greater,
                |a| a.re.is_nan() || a.im.is_nan(),
            );
        }
    }
}

fn each<T: Copy>((into, other): (&mut [T], &[T]), join: impl Fn(T, T) -> T) {
    into.iter_mut().zip(other).for_each(|(a, &b)| *a = join(*a, b));
}

fn choose<T: Copy>(
    action: Action,
    operands: (&mut [T], &[T]),
    add: impl Fn(T, T) -> T,
    is_greater: impl Fn(T, T) -> bool,
    is_nan: impl Fn(T) -> bool,
) {
    match action {
        Action::Max => each(operands, |a, b| if is_nan(a) || !is_nan(b) && is_greater(a, b) { a } else { b }),
        Action::Min => each(operands, |a, b| if is_nan(a) || !is_nan(b) && is_greater(b, a) { a } else { b }),
        _ => each(operands, add),
    }
}

fn singles(action: Action, operands: (&mut [f32], &[f32])) {
    choose(action, operands, |a, b| a + b, |a, b| a > b, f32::is_nan);
}

fn halves<T>(action: Action, (into, other): (&mut [T], &[T]))
where
    [T]: HalfFloatSliceExt,
{
    const TILE: usize = 1024;
    let (mut left, mut right) = ([0.0; TILE], [0.0; TILE]);
    for (into, other) in into.chunks_mut(TILE).zip(other.chunks(TILE)) {
        let (left, right) = (&mut left[..into.len()], &mut right[..into.len()]);
        into.convert_to_f32_slice(left);
        other.convert_to_f32_slice(right);
        singles(action, (left, right));
        into.convert_from_f32_slice(left);
    }
}
