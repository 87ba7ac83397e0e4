//! Cross-entropy, fused with the product that makes its logits: that runs in chunks of rows, so the logits never
//! exist together. A chunk's gradient follows it at once, unless the cotangent depends on the loss.

use std::ops::RangeInclusive;

use unipool_ir::{AxisSet, Primitive, Result, Routine, Slice, Tuple, View, ensure};

use super::result_dtype;
use crate::deferred::Call;
use crate::graph::{Op, Trace};
use crate::ops::{
    add, astype, concatenate, depends, expand_dims, logsumexp_parts, narrow, reshape_to, squeeze, subtract,
    take_along_axis, take_slice,
};
use crate::transforms::CustomRules;
use crate::{Array, Stream};

/// Two or three exist at a time. Each costs a sum of the weight's gradient, so there are more only if that is small.
const CHUNKS: RangeInclusive<usize> = 6..=16;
/// Fewer logits are not worth the kernels.
const MIN_LOGITS: usize = 1 << 20;
/// Chunks of fewer rows would make slow products.
const MIN_CHUNK_ROWS: usize = 32;
/// The most operations between the product and the loss.
const MAX_STEPS: usize = 16;

/// `-log(softmax(logits)[target])` over the last axis, in `float32` or wider.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    if Trace::defers() {
        return Call::CrossEntropy.defer(&[Some(logits), Some(targets)]);
    }
    result_dtype("cross_entropy", logits, [None; 2])?;
    let batch = &logits.shape()[..logits.ndim() - 1];
    ensure!(
        targets.shape() == batch,
        "[cross_entropy] The targets must have shape {}, not {}.",
        Tuple(batch),
        Tuple(targets.shape())
    );
    let Some(head) = Head::behind(logits) else { return of_logits(logits, targets) };
    let whole = of_logits(&logits.lazy_copy(), targets)?;
    Ok(Array::unless_needed(&head.nodes, &head.in_chunks(targets)?, &whole))
}

fn of_logits(logits: &Array, targets: &Array) -> Result<Array> {
    let chosen = take_along_axis(logits, &expand_dims(targets, -1)?, Some(-1))?;
    let last = AxisSet::EMPTY.with(logits.ndim() - 1);
    let (peak, rest) = logsumexp_parts(&astype(logits, logits.dtype().widened())?, last)?;
    // The peak goes first, so that an offset which all logits share costs no digits.
    squeeze(&add(subtract(peak, chosen)?, rest)?, -1)
}

/// Makes the gradient wait for `losses`, so that it is the last to read their logits.
fn before_gradient(losses: Array) -> Array {
    let rules = CustomRules::default().vjp(|losses, cotangents, _| depends(cotangents, losses));
    rules.attach(std::slice::from_ref(&losses), vec![losses.clone()]).swap_remove(0)
}

/// How logits come from a product with a matrix, each row by itself.
struct Head {
    /// From the product to the logits.
    nodes: Vec<Array>,
    /// The inputs of each, and which of those has the rows.
    inputs: Vec<(Vec<Array>, usize)>,
}

impl Head {
    fn behind(logits: &Array) -> Option<Self> {
        let classes = *logits.shape().last()?;
        (logits.size() >= MIN_LOGITS && logits.size() / classes >= CHUNKS.start() * MIN_CHUNK_ROWS)
            .then_some(())?;
        let (mut head, mut node) = (Self { nodes: Vec::new(), inputs: Vec::new() }, logits.clone());
        while head.nodes.len() < MAX_STEPS && !node.is_scheduled() && node.shape().last() == Some(&classes) {
            let inputs = node.inputs().into_vec();
            let place = usize::from(matches!(&inputs[..], [a, _] if a.ndim() < 2));
            let is_product = match (&node.0.op, &inputs[..]) {
                (Op::Copy, _) => false,
                (Op::Primitive(primitive), [x, rest @ ..]) => match primitive {
                    Primitive::Unary(_) | Primitive::Cast(_) => false,
                    Primitive::View(View::Reshape(_) | View::Flatten(..)) => false,
                    Primitive::View(View::Slice(slice)) if x.shape().last() == Some(&classes) => {
                        (slice.step.last() == Some(&1)).then_some(false)?
                    }
                    Primitive::Binary(_) if inputs[1 - place].ndim() < 2 => false,
                    Primitive::Routine(Routine::Matmul { .. } | Routine::QuantizedMatmul(_))
                        if rest[0].ndim() == 2 =>
                    {
                        // Each chunk decodes the weight, or adds to its gradient, which must be the smaller cost.
                        let is_free = rest.len() == 1 && !rest[0].is_traced();
                        (is_free || logits.size() / classes >= 2 * x.shape()[x.ndim() - 1]).then_some(true)?
                    }
                    _ => return None,
                },
                _ => return None,
            };
            let next = inputs[place].clone();
            head.nodes.insert(0, std::mem::replace(&mut node, next));
            head.inputs.insert(0, (inputs, place));
            if is_product {
                return Some(head);
            }
        }
        None
    }

    /// The left side of the product, with a row for each of the logits'.
    fn rows(&self) -> Result<Array> {
        let mut x = self.inputs[0].0[0].clone();
        let features = x.shape()[x.ndim() - 1];
        for node in &self.nodes[1..] {
            let shape = [&node.shape()[..node.ndim() - 1], &[features]].concat();
            x = match node.0.primitive() {
                Some(Primitive::View(View::Slice(slice))) => {
                    take_slice(&x, Slice { shape: shape.into(), ..slice.clone() })?
                }
                _ => reshape_to(&x, &shape)?,
            };
        }
        reshape_to(&x, &[x.size() / features, features])
    }

    fn logits_of(&self, rows: Array) -> Result<Array> {
        self.nodes.iter().zip(&self.inputs).try_fold(rows, |rows, (node, (inputs, place))| {
            let Some(primitive) =
                node.0.primitive().filter(|primitive| !matches!(primitive, Primitive::View(_)))
            else {
                return Ok(rows);
            };
            let (_stream, mut inputs) = (node.0.stream.map(Stream::enter), inputs.iter().collect::<Vec<_>>());
            inputs[*place] = &rows;
            Array::apply(primitive.clone(), &inputs)
        })
    }

    fn in_chunks(&self, targets: &Array) -> Result<Array> {
        let (rows, count) = (self.rows()?, targets.size());
        let chunks =
            (count / (2 * rows.shape()[1].max(MIN_CHUNK_ROWS))).clamp(*CHUNKS.start(), *CHUNKS.end());
        let (flat, each) = (reshape_to(targets, &[count])?, count.div_ceil(chunks).next_multiple_of(8));
        let loss = |first: usize| {
            let part = |all: &Array| narrow(all, 0, first, each.min(count - first));
            of_logits(&self.logits_of(part(&rows)?)?, &part(&flat)?).map(before_gradient)
        };
        reshape_to(
            &concatenate(&(0..count).step_by(each).map(loss).collect::<Result<Vec<_>>>()?, 0)?,
            targets.shape(),
        )
    }
}
