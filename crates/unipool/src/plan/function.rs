//! A traced function as part of a plan.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use unipool_ir::Result;
use unipool_runtime::Residence;

use super::flat::Flat;
use super::place::{Placement, Reasons, place};
use super::{Plan, cache};
use crate::graph::Template;

/// A function of up to this many steps is planned with its caller, so that it fuses with its neighbours.
const MAX_INLINED: usize = 64;

pub(crate) struct Function {
    pub(super) template: Arc<Template>,
    /// No other function has had it.
    pub(super) id: u64,
    /// Present if it is not inlined. Its callers then lower this plan as one task of theirs.
    pub(super) planned: Option<Planned>,
}

pub(super) struct Planned {
    pub(super) plan: Arc<Plan>,
    pub(super) reasons: Reasons,
}

impl Function {
    /// `residences` says where the bytes of each parameter are expected to be.
    pub(crate) fn new(template: Arc<Template>, residences: &[Residence]) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mut function = Self { template, id: COUNT.fetch_add(1, Relaxed), planned: None };
        if function.template.tape.steps.len() > MAX_INLINED {
            let flat = function.flat();
            let mut leaves = vec![Residence::default(); flat.len()];
            function
                .template
                .used_parameters()
                .for_each(|(parameter, step)| leaves[flat.at[step]] = residences[parameter]);
            let Placement { lanes, reasons } = place(&flat, &|leaf| leaves[leaf])?;
            let plan = cache::plan(&flat, &lanes)?;
            function.planned = Some(Planned { plan, reasons });
        }
        Ok(function)
    }

    pub(super) fn is_inlined(&self) -> bool {
        self.planned.is_none()
    }

    pub(super) fn flat(&self) -> Flat<'_> {
        let tape = &self.template.tape;
        Flat::new(tape, tape.roots.iter().copied())
    }
}
