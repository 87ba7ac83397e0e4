//! A traced function as part of a plan.

use std::sync::Arc;

use unipool_ir::Result;
use unipool_runtime::Residence;

use super::flat::Flat;
use super::place::{Placement, Reasons, place};
use super::{Plan, cache};
pub(crate) use crate::graph::Function;
use crate::graph::Op;

pub(super) struct Planned {
    pub(super) plan: Arc<Plan>,
    pub(super) reasons: Reasons,
}

impl Function {
    /// Made for the first call that is not inlined. Its caller lowers this plan as one task.
    pub(super) fn planned(&self) -> Option<&Planned> {
        self.plan.get()
    }

    pub(super) fn flat(&self) -> Flat<'_> {
        let tape = &self.template.tape;
        Flat::new(tape, tape.roots.iter().copied())
    }

    /// Plans each function that `flat` calls and that has no plan yet.
    pub(super) fn plan_callees(flat: &Flat) -> Result<()> {
        for &call in &flat.calls {
            if let Some(Op::Call(function)) = flat.op(call)
                && function.planned().is_none()
            {
                let planned = function.plan()?;
                function.plan.get_or_init(|| planned);
            }
        }
        Ok(())
    }

    fn plan(&self) -> Result<Planned> {
        let flat = self.flat();
        Self::plan_callees(&flat)?;
        let mut leaves = vec![Residence::default(); flat.len()];
        for (parameter, step) in self.template.used_parameters() {
            leaves[flat.at[step]] = self.residences[parameter];
        }
        let Placement { streams, reasons } = place(&flat, &|leaf| leaves[leaf])?;
        Ok(Planned { plan: cache::plan(&flat, &streams)?, reasons })
    }
}
