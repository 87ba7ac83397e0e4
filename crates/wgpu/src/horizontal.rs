//! Horizontal fusion, as in PyTorch's multi-tensor apply: the dispatches of one shader share a grid, and each
//! workgroup looks up whose it is. Every operand is then a binding array, with a buffer for each member.

use unipool_ir::{Fused, Horizontal, Result};
use unipool_runtime::{Operand, Scratch};

use crate::generated::{Generated, Work, dispatches};
use crate::pipeline::{ARGUMENT_BYTES, Source};
use crate::profile::Profile;
use crate::queue::Recorder;

/// Fewer dispatches just run side by side, with no second shader to compile and no table to search.
const MIN_MEMBERS: usize = 5;
/// A shader is compiled for so many members, or else for all that fit. Unused places are bound too.
const FEW_MEMBERS: usize = 16;
/// The words of one entry in the table of a grid, and what uniform memory aligns structures to.
const ROW: usize = 4;

/// Dispatches that one shader can run.
struct Group<'a> {
    /// How many dispatches of its member each one follows, as the fold of a split sum does.
    phase: usize,
    shader: Generated,
    members: Vec<Work<'a>>,
}

pub(crate) fn launch<'a>(
    recorder: &mut Recorder,
    members: impl Iterator<Item = (&'a Fused, &'a [Operand<'a>], &'a [Operand<'a>])>,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    let mut groups: Vec<Group> = Vec::new();
    for (fused, inputs, outputs) in members {
        let mut phase = 0;
        dispatches(recorder.device, fused, [inputs, outputs], scratch, |shader, work| {
            match groups.iter_mut().find(|group| group.phase == phase && group.shader == shader) {
                Some(group) => group.members.push(work),
                None => groups.push(Group { phase, shader, members: vec![work] }),
            }
            phase += 1;
            Ok(())
        })?;
    }
    groups.sort_by_key(|group| group.phase);
    groups.iter().try_for_each(|group| group.record(recorder))
}

impl Group<'_> {
    fn record(&self, recorder: &mut Recorder) -> Result<()> {
        let room = self.room(&recorder.device.profile);
        for members in self.members.chunks(room) {
            if members.len() < MIN_MEMBERS {
                members.iter().try_for_each(|work| work.record(recorder, self.shader.clone()))?;
                continue;
            }
            let places = if self.members.len() <= FEW_MEMBERS { room.min(FEW_MEMBERS) } else { room };
            let padded = members.iter().cycle().take(places);
            let bound: Vec<_> = padded.flat_map(|work| work.bound.iter().cloned()).collect();
            let (table, workgroups) = table(members, places);
            let source = Source::Generated(Generated { members: places, ..self.shader.clone() });
            recorder.record(&source, &bound, &table, [workgroups, 1])?;
        }
        Ok(())
    }

    /// The most members of one dispatch.
    fn room(&self, profile: &Profile) -> usize {
        let buffers: usize = self.shader.bindings.iter().map(|binding| binding.buffers()).sum();
        let words = ROW + self.members[0].arguments.len().next_multiple_of(ROW);
        let limits = [profile.arrayed_buffers / buffers, (ARGUMENT_BYTES / size_of::<u32>() - ROW) / words];
        limits.into_iter().fold(Horizontal::MAX_MEMBERS, usize::min).max(1)
    }
}

/// The `Table` of `horizontal.wgsl`, up to the last member's arguments, and the workgroups of all members.
fn table(members: &[Work], places: usize) -> (Vec<u32>, usize) {
    let (mut words, mut end) = (vec![0; ROW], 0);
    for &Work { size: [groups, parts], .. } in members {
        words.extend([end, groups, parts, 0].map(|count| count as u32));
        end += groups * parts;
    }
    words.resize((1 + places) * ROW, u32::MAX);
    for work in members {
        words.extend_from_slice(&work.arguments);
        words.resize(words.len().next_multiple_of(ROW), 0);
    }
    (words, end)
}
