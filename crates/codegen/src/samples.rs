//! Variants that between them use every operation, dtype and strategy, so that back ends can check
//! that their code compiles where there is no GPU.

use unipool_ir::{
    AxisSet, BinaryOp, Dtype, Expr, Fused, Layout, ProgramBuilder, ReduceOp, Result, Scalar, UnaryOp,
};
use unipool_runtime::Operand;

use crate::{Machine, Nowhere, Variant, schedule};

/// The samples for `machine`, with only the instructions that it `knows`, from one dtype to another.
pub fn variants(machine: &Machine, knows: fn(Expr, [Dtype; 2]) -> bool) -> Result<Vec<Variant>> {
    let machine = Machine { address: |_| 0, ..*machine };
    let mut variants = Vec::new();
    let mut add = |fused: Fused, input: Layout| {
        let dtype = |value: usize| fused.program.instructions[value].dtype;
        let output = |store: &unipool_ir::Store| {
            let shape = match store {
                _ if store.per_row => fused.reduced.collapse(&fused.shape),
                _ if store.per_column => fused.reduced.select(&fused.shape),
                _ => fused.shape.clone(),
            };
            let layout = Layout::contiguous(&shape).broadcast(&fused.shape);
            Operand { memory: &Nowhere, dtype: dtype(store.value), layout }
        };
        let outputs: Vec<_> = fused.program.stores.iter().map(output).collect();
        let inputs = [Operand { memory: &Nowhere, dtype: dtype(0), layout: input }];
        schedule(&fused, &inputs, &outputs, &machine, &Nowhere, &mut |dispatch| {
            if !variants.contains(&dispatch.variant) {
                variants.push(dispatch.variant);
            }
            Ok(())
        })
    };
    let plain = Layout::contiguous;
    for dtype in Dtype::ALL {
        add(every_operation(dtype, knows), plain(&[5]))?;
        add(folds(dtype, &[64, 1024], 1), plain(&[64, 1024]))?;
    }
    for dtype in [Dtype::Bool, Dtype::BF16, Dtype::F32, Dtype::C64] {
        let shape = [3, 512, 512];
        add(Fused::copy(&shape, dtype, Dtype::F16), plain(&shape))?;
        add(Fused::copy(&shape, dtype, dtype), plain(&shape).pick([0, 2, 1]))?;
        add(folds(dtype, &[1 << 16, 64], 0), plain(&[1 << 16, 64]))?;
    }
    for shape in [[2, 3], [64, 1024], [64, 1023], [2, 1 << 16]] {
        add(softmax(&shape, false), plain(&shape))?;
    }
    if machine.window.is_none() {
        for shape in [[64, 768], [64, 8191]] {
            add(softmax(&shape, true), plain(&shape))?;
        }
    }
    for words in [5, 1 << 16] {
        add(random_words(words), plain(&[]).broadcast(&[words]))?;
    }
    add(folds(Dtype::U8, &[3, 1 << 31], 1), plain(&[3, 1 << 31]))?;
    add(Fused::copy(&[1 << 31, 3], Dtype::U8, Dtype::I8), plain(&[3, 1 << 31]).pick([1, 0]))?;
    Ok(variants)
}

/// Sums every operation on `dtype` and every cast from it, so that none is dead code.
fn every_operation(dtype: Dtype, knows: fn(Expr, [Dtype; 2]) -> bool) -> Fused {
    let mut builder = ProgramBuilder::default();
    let (a, b) = (builder.load(0, dtype, false), builder.constant(Scalar::from_i128(1, dtype)));
    let unary = UnaryOp::ALL.iter().filter_map(|&op| Some((Expr::Unary(op, a), op.dtype(dtype)?)));
    let binary = BinaryOp::ALL.iter().filter_map(|&op| Some((Expr::Binary(op, a, b), op.dtype(dtype)?)));
    let casts = Dtype::ALL.into_iter().map(|to| (Expr::Cast(a), to));
    let counter = builder.counter(AxisSet::all(1), Dtype::U32);
    let mut total = builder.cast(counter, Dtype::F32);
    for (expr, result) in
        unary.chain(binary).chain(casts).filter(|&(expr, result)| knows(expr, [dtype, result]))
    {
        let value = builder.push(expr, result);
        let value = builder.cast(value, Dtype::F32);
        total = builder.push(Expr::Binary(BinaryOp::Add, total, value), Dtype::F32);
    }
    let mask = builder.cast(total, Dtype::Bool);
    let chosen = builder.push(Expr::Select(mask, a, b), dtype);
    builder.store(chosen, false);
    builder.finish(&[5], AxisSet::EMPTY)
}

fn folds(dtype: Dtype, shape: &[usize], axis: usize) -> Fused {
    let mut builder = ProgramBuilder::default();
    let loaded = builder.load(0, dtype, false);
    let term = builder.cast(loaded, dtype.widened());
    for op in [ReduceOp::Sum, ReduceOp::Max].into_iter().filter(|op| op.combine().dtype(dtype).is_some()) {
        let total = builder.push(Expr::Reduce(op, term), dtype.widened());
        let result = builder.cast(total, dtype);
        builder.store(result, true);
    }
    builder.finish(shape, AxisSet::EMPTY.with(axis))
}

fn random_words(words: usize) -> Fused {
    let mut builder = ProgramBuilder::default();
    let (key, counter) = (builder.load(0, Dtype::U32, false), builder.counter(AxisSet::all(1), Dtype::U32));
    let count = builder.constant(Scalar::from(words as u32));
    let word = builder.push(Expr::Random([key, key, counter, count]), Dtype::U32);
    builder.store(word, false);
    builder.finish(&[words], AxisSet::EMPTY)
}

fn softmax(shape: &[usize], sums_columns: bool) -> Fused {
    let mut builder = ProgramBuilder::default();
    let x = builder.load(0, Dtype::F32, false);
    let mut push = |expr| builder.push(expr, Dtype::F32);
    let greatest = push(Expr::Reduce(ReduceOp::Max, x));
    let shifted = push(Expr::Binary(BinaryOp::Subtract, x, greatest));
    let weight = push(Expr::Unary(UnaryOp::Exp, shifted));
    let total = push(Expr::Reduce(ReduceOp::Sum, weight));
    let share = push(Expr::Binary(BinaryOp::Divide, weight, total));
    builder.store(share, false);
    if sums_columns {
        builder.store_column_sums(share);
    }
    builder.finish(shape, AxisSet::EMPTY.with(1))
}
