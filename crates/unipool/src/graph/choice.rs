//! Two ways to one value, of which a walk takes the better once it is known what else the program needs.

use std::sync::{Arc, Weak};

use super::{Node, Op};
use crate::Array;

/// The nodes that the second way computes and the first does without.
#[derive(Clone)]
pub(crate) struct Choice(Arc<[Weak<Node>]>);

impl Array {
    /// `shortcut`, unless something else needs any of `nodes`: then `plain`, which holds each of them just once.
    pub(crate) fn unless_needed(nodes: &[Array], shortcut: &Array, plain: &Array) -> Self {
        let choice = Choice(nodes.iter().map(|node| Arc::downgrade(&node.0)).collect());
        Self::record(Op::Choice(choice), plain.spec().clone(), None, &[shortcut, plain])
    }
}

impl Choice {
    /// Leaves `node`, whose op this is, with one input, which it hands on.
    pub(super) fn settle(&self, node: &Node) {
        let is_needed = |node: &Weak<Node>| {
            node.strong_count() != 1 || node.upgrade().is_some_and(|node| node.tensor.get().is_some())
        };
        let mut inputs = node.inputs.lock();
        if inputs.len() == 2 {
            inputs.remove(usize::from(!self.0.iter().any(is_needed)));
        }
    }
}
