//! Common subexpressions among scalars, such as the rate and bias corrections that an optimizer which is not compiled
//! records again for each weight.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::Primitive;

use super::StreamRef;
use super::guard::Question;
use super::prune::Graph;

/// With fewer operations on scalars there is little to find.
const MIN_SCALARS: usize = 32;

/// For each step the first that has its value; or nothing, if that was not looked for.
pub(super) fn originals(graph: &Graph, streams: &[Option<StreamRef>]) -> Vec<usize> {
    use Primitive::{Binary, Cast, Fill, Select, Unary};
    let flat = graph.flat;
    let is_scalar = |&step: &usize| {
        graph.rank(step) == 0 && matches!(flat.primitive(step), Some(Unary(_) | Binary(_) | Select | Cast(_)))
    };
    if (0..flat.len()).filter(is_scalar).nth(MIN_SCALARS).is_none() {
        return Vec::new();
    }
    let mut originals: Vec<usize> = (0..flat.len()).collect();
    let mut known = FxHashMap::default();
    for step in (0..flat.len()).filter(is_scalar) {
        let fill = |operand: usize| flat.primitive(operand).filter(|primitive| matches!(primitive, Fill(..)));
        let operands: SmallVec<[_; 3]> =
            flat.operands(step).iter().map(|&operand| fill(operand).ok_or(originals[operand])).collect();
        let stream = streams[step].map(|stream| stream.index());
        let first = *known.entry((flat.primitive(step), stream, operands)).or_insert(step);
        let mut pairs = flat.operands(first).iter().zip(flat.operands(step));
        if pairs.all(|(&a, &b)| a == b || fill(a).is_none() || graph.ask(Question::SameValue(a, b))) {
            originals[step] = first;
        }
    }
    originals
}
