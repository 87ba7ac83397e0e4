//! Rematerialization: a value that a closed group left unstored is computed again where that is cheaper than
//! storing it. This keeps an activation's intermediates out of memory between the forward and the backward pass.

use smallvec::SmallVec;

use super::Fuser;
use crate::plan::guard::Question;
use crate::plan::limits;
use crate::plan::prune::Role;
use crate::plan::task::Steps;

/// The most steps that are computed a second time to save storing a value.
const MAX_RECOMPUTED: usize = 24;

impl Fuser<'_> {
    /// Computes `value` again for `reader`, if it is lost and follows cheaply from arrays that are stored. Where it
    /// follows from too many, the step in which those meet is stored: that serves all its other functions too.
    pub(super) fn recompute_if_cheaper(&mut self, value: usize, reader: usize) {
        let graph = self.graph;
        let is_lost = |index: usize| {
            graph.roles[index] == Role::Elementwise
                && !self.stored[index]
                && !self.feeds_routine[index]
                && self.open_home(index).is_none()
                && self.streams[index] == self.streams[reader]
                && graph.same_shape(index, value)
        };
        if !is_lost(value) || !graph.same_shape(self.position(reader).0.space, value) {
            return;
        }
        let Some(lost) = self.behind(value, 2 * MAX_RECOMPUTED, is_lost) else { return };
        // For each lost step, the arrays as large as `value` that it would be computed from.
        let mut sources = SmallVec::<[Steps; 8]>::new();
        let (mut cuts, mut drawn) = (Steps::new(), Steps::new());
        for &index in &lost {
            let mut own = Steps::new();
            for &input in &graph.inputs[index] {
                if let Ok(place) = lost.binary_search(&input) {
                    own.extend_from_slice(&sources[place]);
                } else if self.open_home(input).is_none() && graph.ask(Question::SameSize(input, value)) {
                    own.push(input);
                }
            }
            own.sort_unstable();
            own.dedup();
            // Random words cost too much to draw again, so what follows from them alone is stored: a mask, for one.
            let is_drawn =
                graph.flat.keys(index).is_some() || matches!(own[..], [only] if drawn.contains(&only));
            drawn.extend(is_drawn.then_some(index));
            if is_drawn || !self.are_cheap(&own, value) {
                cuts.push(index);
                own = Steps::from_slice(&[index]);
            }
            sources.push(own);
        }
        cuts.retain(|cut| sources[lost.len() - 1].contains(cut));
        let is_again = |index: usize| lost.binary_search(&index).is_ok() && !cuts.contains(&index);
        let Some(again) = self.behind(value, MAX_RECOMPUTED, is_again) else { return };
        match cuts[..] {
            [] => {}
            [cut] if cut != value && self.width(cut) <= self.width(value) && self.reserve_output(cut) => {
                self.store(cut)
            }
            _ => return,
        }
        again.iter().flat_map(|&index| &graph.inputs[index]).for_each(|&input| self.unread[input] += 1);
        again.into_iter().for_each(|index| self.fuse(index));
    }

    /// `value` and the steps behind it for as far as it `follows` them, in order, unless they are more than `most`.
    fn behind(&self, value: usize, most: usize, follows: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
        let (mut found, mut next) = (vec![value], 0);
        while let Some(&index) = found.get(next).filter(|_| found.len() <= most) {
            next += 1;
            for &input in &self.graph.inputs[index] {
                if !found.contains(&input) && follows(input) {
                    found.push(input);
                }
            }
        }
        found.sort_unstable();
        (found.len() <= most).then_some(found)
    }

    /// Whether reading `sources` costs no more than writing and reading `value`. Two are kept in the place of one
    /// only until the next routine.
    fn are_cheap(&self, sources: &[usize], value: usize) -> bool {
        let is_recent =
            self.homes[value].is_some_and(|(group, _)| self.groups[group].routines_before == self.routines);
        match *sources {
            [] => true,
            // A wide total would be stored just for this.
            [only]
                if self.graph.consumers[only] == 1
                    && self.homes[only].is_some()
                    && !self.stored[only]
                    && !self.graph.flat.wanted[only] =>
            {
                self.width(only) <= self.width(value)
            }
            [only] => self.width(only) <= self.width(value).max(4),
            [a, b] => is_recent && self.width(a) + self.width(b) <= 2 * self.width(value),
            _ => false,
        }
    }

    /// Whether the closed group of `member` has an operand to spare for it.
    fn reserve_output(&mut self, member: usize) -> bool {
        let Some((group, _)) = self.homes[member] else { return false };
        let group = &mut self.groups[group];
        group.most_outputs += 1;
        group.inputs.len() + group.most_outputs <= limits(group.stream).operands
    }

    fn width(&self, index: usize) -> usize {
        self.graph.flat.spec(index).dtype.size()
    }
}
