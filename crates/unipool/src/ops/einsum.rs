//! Einstein summation, as a greedy sequence of batched matrix products.

use rustc_hash::FxHashMap;
use unipool_ir::{AxisSet, Dtype, Layout, ReduceOp, Result, Shape, Tuple, ensure, error};

use super::{as_strided, astype, fold, matmul, multiply, permute, reshape_to, squeeze_set};
use crate::Array;

/// Choosing the order of products takes time cubic in this.
const MAX_OPERANDS: usize = 256;

/// A letter, or for the axes under an ellipsis a number above all letters, counted from the right.
type Label = u32;
const ELLIPSIS: Label = 256;

struct Equation {
    operands: Vec<Vec<Label>>,
    output: Vec<Label>,
    lengths: FxHashMap<Label, usize>,
}

/// The labels of one term; an ellipsis stands for as many as `covered` says, given the count of letters.
fn parse_term(term: &str, covered: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) =
        term.split_once("...").map_or((term, None), |(before, after)| (before, Some(after)));
    let letters = |text: &str| -> Result<Vec<Label>> {
        let label = |letter: char| letter.is_ascii_alphabetic().then_some(letter as Label);
        text.chars()
            .map(|letter| {
                label(letter).ok_or_else(|| error!(Value, "[einsum] Subscripts are letters, not {letter:?}."))
            })
            .collect()
    };
    let (mut labels, rest) = (letters(before)?, letters(after.unwrap_or_default())?);
    let covered = after.map_or(0, |_| covered(labels.len() + rest.len()));
    labels.extend((0..covered as Label).rev().map(|place| ELLIPSIS + place).chain(rest));
    Ok(labels)
}

impl Equation {
    fn parse(subscripts: &str, arrays: &[Array]) -> Result<Self> {
        ensure!(
            (1..=MAX_OPERANDS).contains(&arrays.len()),
            "[einsum] It takes 1 to {MAX_OPERANDS} operands."
        );
        let text = subscripts.replace(' ', "");
        let (terms, explicit) =
            text.split_once("->").map_or((text.as_str(), None), |(terms, output)| (terms, Some(output)));
        let terms: Vec<&str> = terms.split(',').collect();
        ensure!(
            terms.len() == arrays.len(),
            "[einsum] There are {} terms for {} operands.",
            terms.len(),
            arrays.len()
        );
        let (mut operands, mut lengths) = (Vec::new(), FxHashMap::default());
        for (term, array) in terms.into_iter().zip(arrays) {
            let labels = parse_term(term, |letters| array.ndim().saturating_sub(letters))?;
            ensure!(
                labels.len() == array.ndim(),
                "[einsum] The term {term:?} does not fit shape {}.",
                Tuple(array.shape())
            );
            for (axis, (&label, &length)) in labels.iter().zip(array.shape()).enumerate() {
                let (known, first) =
                    (lengths.entry(label).or_insert(1), labels.iter().position(|&other| other == label));
                let agrees = (*known == 1 || length == 1 || *known == length)
                    && array.shape()[first.unwrap_or(axis)] == length;
                ensure!(
                    agrees,
                    "[einsum] Axis {axis} of the term {term:?} has length {length}, unlike another of its subscript."
                );
                *known = if length == 1 { *known } else { length };
            }
            operands.push(labels);
        }
        let covered = lengths.keys().filter(|&&label| label >= ELLIPSIS).count();
        let output = match explicit {
            Some(term) => parse_term(term, |_| covered)?,
            None => {
                let once =
                    |letter: &Label| operands.iter().flatten().filter(|label| *label == letter).count() == 1;
                parse_term("...", |_| covered)?.into_iter().chain((0..ELLIPSIS).filter(once)).collect()
            }
        };
        for (place, label) in output.iter().enumerate() {
            let letter = char::from(*label as u8);
            ensure!(
                lengths.contains_key(label),
                "[einsum] The output's subscript {letter:?} is in no operand."
            );
            ensure!(
                !output[..place].contains(label),
                "[einsum] The output repeats the subscript {letter:?}."
            );
        }
        Ok(Self { operands, output, lengths })
    }

    fn size<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> f64 {
        labels.into_iter().map(|label| self.lengths[label] as f64).product()
    }

    /// Whether it takes more than one product or sum.
    fn has_partial_results(&self) -> bool {
        let is_summed_first = |own: &[Label], other: &[Label]| {
            own.iter().any(|label| !other.contains(label) && !self.output.contains(label))
        };
        match &self.operands[..] {
            [_] => false,
            [a, b] => is_summed_first(a, b) || is_summed_first(b, a),
            _ => true,
        }
    }

    /// The labels of the `chosen` terms, each once, and those of them that are needed afterwards.
    fn merge(&self, terms: &[Vec<Label>], chosen: &[usize]) -> (Vec<Label>, Vec<Label>) {
        let mut all: Vec<Label> = chosen.iter().flat_map(|&term| terms[term].iter().copied()).collect();
        all.sort_unstable();
        all.dedup();
        let others =
            || terms.iter().enumerate().filter(|(term, _)| !chosen.contains(term)).map(|(_, labels)| labels);
        let kept = all
            .iter()
            .copied()
            .filter(|label| others().chain([&self.output]).any(|labels| labels.contains(label)))
            .collect();
        (all, kept)
    }

    /// At each step, the pair whose product frees the most memory, and at a tie takes the least work.
    fn path(&self) -> EinsumPath {
        let everything = self.size(self.lengths.keys());
        let naive_operations = everything * self.operands.len() as f64;
        let (mut terms, mut steps, mut operations) = (self.operands.clone(), Vec::new(), 0.0);
        while terms.len() > 1 {
            let pairs = (0..terms.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
            let rate = |pair: [usize; 2]| {
                let (all, kept) = self.merge(&terms, &pair);
                (
                    (
                        self.size(&kept) - self.size(&terms[pair[0]]) - self.size(&terms[pair[1]]),
                        self.size(&all),
                    ),
                    pair,
                    kept,
                )
            };
            let best =
                pairs.map(rate).min_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(std::cmp::Ordering::Equal));
            let Some(((_, work), [first, second], kept)) = best else { break };
            terms.remove(second);
            terms[first..].rotate_left(1);
            *terms.last_mut().expect("one of the pair is left") = kept;
            steps.push(vec![first, second]);
            operations += 2.0 * work;
        }
        if steps.is_empty() {
            (steps, operations) = (vec![vec![0]], everything);
        }
        EinsumPath { steps, naive_operations, operations }
    }
}

/// The order in which [`einsum`] multiplies.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EinsumPath {
    /// The operands that each step takes out of the list; its result joins the end.
    pub steps: Vec<Vec<usize>>,
    /// The arithmetic operations of one loop over all subscripts.
    pub naive_operations: f64,
    /// Those of this path.
    pub operations: f64,
}

/// How [`einsum`] would compute its result.
pub fn einsum_path(subscripts: &str, operands: &[Array]) -> Result<EinsumPath> {
    Ok(Equation::parse(subscripts, operands)?.path())
}

/// An array with a different label for each axis.
struct Term {
    array: Array,
    labels: Vec<Label>,
}

impl Term {
    /// Takes the diagonal of repeated labels, and drops axes of length one, which broadcast.
    fn new(array: &Array, labels: &[Label]) -> Result<Self> {
        let units: AxisSet = (0..labels.len()).filter(|&axis| array.shape()[axis] == 1).collect();
        let (mut array, all) = (squeeze_set(array, units)?, units.remove(labels));
        let repeats: AxisSet = (0..all.len()).filter(|&axis| all[..axis].contains(&all[axis])).collect();
        let labels = repeats.remove(&all).to_vec();
        if !repeats.is_empty() {
            let whole = Layout::contiguous(array.shape()).strides;
            let stride = |label: &Label| {
                all.iter().zip(&whole).filter(|axis| axis.0 == label).map(|axis| axis.1).sum()
            };
            array = as_strided(
                &array,
                &repeats.remove(array.shape()),
                Some(&labels.iter().map(stride).collect::<Vec<_>>()),
                0,
            )?;
        }
        Ok(Self { array, labels })
    }

    fn sum_all_but(self, keep: impl Fn(&Label) -> bool) -> Result<Self> {
        let axes: AxisSet = (0..self.labels.len()).filter(|&axis| !keep(&self.labels[axis])).collect();
        let op = if self.array.dtype() == Dtype::Bool { ReduceOp::Max } else { ReduceOp::Sum };
        Ok(Self { array: fold(&self.array, op, axes, false)?, labels: axes.remove(&self.labels).to_vec() })
    }

    /// The array with one axis for each group of labels. Labels that it lacks count as length one.
    fn arranged(&self, groups: &[&[Label]]) -> Result<Array> {
        let axes = |group: &[Label]| {
            group
                .iter()
                .filter_map(|label| self.labels.iter().position(|own| own == label))
                .collect::<Shape>()
        };
        let shape: Shape = groups
            .iter()
            .map(|group| axes(group).iter().map(|&axis| self.array.shape()[axis]).product())
            .collect();
        reshape_to(&permute(&self.array, groups.iter().flat_map(|group| axes(group)))?, &shape)
    }

    fn contract(self, other: Self, kept: &[Label], lengths: &FxHashMap<Label, usize>) -> Result<Self> {
        let a = self.sum_all_but(|label| kept.contains(label) || other.labels.contains(label))?;
        let b = other.sum_all_but(|label| kept.contains(label) || a.labels.contains(label))?;
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let columns: Vec<Label> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let batch_axes: Vec<&[Label]> = batch.chunks(1).collect();
        let left = a.arranged(&[&batch_axes[..], &[&rows, &inner]].concat())?;
        let right = b.arranged(&[&batch_axes[..], &[&inner, &columns]].concat())?;
        let product = if inner.is_empty() { multiply(left, right)? } else { matmul(&left, &right)? };
        let labels = [batch.clone(), rows, columns].concat();
        Ok(Self {
            array: reshape_to(&product, &labels.iter().map(|label| lengths[label]).collect::<Shape>())?,
            labels,
        })
    }
}

/// The sum of products that `subscripts` describes in NumPy's notation, such as `"bij,bjk->bik"`.
pub fn einsum(subscripts: &str, operands: &[Array]) -> Result<Array> {
    let equation = Equation::parse(subscripts, operands)?;
    let dtype = operands.iter().map(Array::dtype).fold(Dtype::Bool, Dtype::promote);
    // A result on the way may overflow `float16` although the last one fits.
    let roomy = if dtype == Dtype::F16 && equation.has_partial_results() { Dtype::F32 } else { dtype };
    let term = |(array, labels): (&Array, &Vec<Label>)| Term::new(&astype(array, roomy)?, labels);
    let mut terms = operands.iter().zip(&equation.operands).map(term).collect::<Result<Vec<_>>>()?;
    for step in equation.path().steps {
        if let [first, second] = step[..] {
            let (_, kept) =
                equation.merge(&terms.iter().map(|term| term.labels.clone()).collect::<Vec<_>>(), &step);
            let (b, a) = (terms.remove(second), terms.remove(first));
            terms.push(a.contract(b, &kept, &equation.lengths)?);
        }
    }
    let last = terms.swap_remove(0).sum_all_but(|label| equation.output.contains(label))?;
    astype(last.arranged(&equation.output.chunks(1).collect::<Vec<_>>())?, dtype)
}
