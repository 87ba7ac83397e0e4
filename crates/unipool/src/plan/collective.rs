//! Queues an operation among processes.

use unipool_comm::Group;
use unipool_ir::{Collective, CollectiveOp, Spec};
use unipool_runtime::Tensor;

use super::run::{Launcher, Tensors};

impl Launcher<'_> {
    /// It runs even if its operands are empty, since another rank's may not be.
    pub(super) fn collective(
        &mut self,
        collective: &Collective,
        mut inputs: Tensors,
        spec: &Spec,
    ) -> Tensors {
        let input = inputs.pop().filter(|_| !matches!(collective.op, CollectiveOp::Receive(..)));
        let mut input = input.map(|input| self.contiguous(input));
        let output = match input.take_if(|_| matches!(collective.op, CollectiveOp::Send(_))) {
            // The result must carry the wait and any failure, so it needs a buffer that no other array sees.
            Some(sent) => input.insert(self.writable(sent)).clone(),
            None => Tensor::new(spec, None),
        };
        Group::numbered(collective.group).enqueue(
            self.batch,
            self.lane,
            &collective.op,
            input.as_ref(),
            &output,
        );
        Tensors::from_elem(output, 1)
    }
}
