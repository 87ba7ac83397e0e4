//! How loops and branches differentiate and vectorise: each becomes another, of its transformed functions.

use unipool_ir::{Result, bail};

use super::{Control, Kind};
use crate::Array;
use crate::ops::{add, any, astype, expand_set, select, swapaxes, zeros};
use crate::rules::{Batched, Call, Derivatives, Rules, or_zeros};
use crate::transforms::autodiff::reverse;
use crate::transforms::tree::FlatFunction;
use crate::transforms::{jvp, map_flat};

/// The `items` at `places`.
fn picked<T: Clone>(items: &[T], places: &[usize]) -> Vec<T> {
    places.iter().map(|&place| items[place].clone()).collect()
}

/// `items` with `values` at `places`.
fn replaced<T>(mut items: Vec<T>, places: &[usize], values: impl IntoIterator<Item = T>) -> Vec<T> {
    places.iter().zip(values).for_each(|(&place, value)| items[place] = value);
    items
}

/// So many derivatives, which are zero but at `places`.
fn spread(count: usize, places: &[usize], values: &[Array]) -> Derivatives {
    replaced(vec![None; count], places, values.iter().cloned().map(Some))
}

/// The derivatives at `places`, which belong to `arrays`.
fn filled(derivatives: &[Option<Array>], arrays: &[Array], places: &[usize]) -> Result<Vec<Array>> {
    places.iter().map(|&place| or_zeros(derivatives[place].clone(), &arrays[place])).collect()
}

/// A function for each branch.
fn branches<'a>(branch: &'a impl Fn(usize) -> Result<Vec<Array>>) -> Vec<FlatFunction<'a>> {
    vec![Box::new(move |_| branch(0)), Box::new(move |_| branch(1))]
}

/// The inputs that derivatives pass through. Any inexact carry may come to have one.
struct Active {
    carries: Vec<usize>,
    scanned: Vec<usize>,
    captured: Vec<usize>,
}

impl Active {
    fn all(&self) -> Vec<usize> {
        [&self.carries[..], &self.scanned, &self.captured].concat()
    }
}

impl Control {
    fn active(&self, inputs: &[Array], has_derivative: impl Fn(usize) -> bool) -> Active {
        let (carries, arguments) = (self.kind.carries(), self.kind.arguments());
        let is_active =
            |&place: &usize| inputs[place].dtype().is_inexact() && (place < carries || has_derivative(place));
        let [carries, scanned, captured] = [0..carries, carries..arguments, arguments..self.inputs]
            .map(|places| places.filter(is_active).collect());
        Active { carries, scanned, captured }
    }

    /// The results of a function, and their tangents for those of the inputs at `places`.
    fn push(
        &self,
        body: usize,
        inputs: &[Array],
        places: &[usize],
        tangents: Vec<Array>,
    ) -> Result<(Vec<Array>, Vec<Array>)> {
        let function =
            |chosen: &Vec<Array>| self.call(body, &replaced(inputs.to_vec(), places, chosen.clone()));
        jvp(function, &picked(inputs, places), &tangents)
    }

    /// The cotangents of a function's inputs at `places`.
    fn pull(
        &self,
        body: usize,
        inputs: &[Array],
        places: &[usize],
        cotangents: &[Option<Array>],
    ) -> Result<Vec<Array>> {
        let function =
            |chosen: &[Array]| self.call(body, &replaced(inputs.to_vec(), places, chosen.to_vec()));
        Ok(reverse(Box::new(function), &picked(inputs, places), &|_| Ok(cotangents.to_vec()))?.1)
    }

    /// The results of a function for a batch.
    fn map(&self, body: usize, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let results = map_flat(Box::new(|members| self.call(body, members)), inputs, size)?;
        results.iter().map(|result| result.spread(size)).collect()
    }

    /// A scan the other way over the history, which carries the cotangents of the carry and of what was captured.
    fn pull_scan(
        &self,
        call: &Call,
        cotangents: &[Option<Array>],
        active: &Active,
        length: usize,
        reverse: bool,
    ) -> Result<Vec<Array>> {
        let (carries, arguments, inputs) =
            (self.kind.carries(), self.kind.arguments(), &call.inputs[..self.inputs]);
        let given: Vec<usize> =
            (carries..cotangents.len()).filter(|&place| cotangents[place].is_some()).collect();
        let mut carry = filled(cotangents, call.outputs, &active.carries)?;
        for captured in picked(inputs, &active.captured) {
            carry.push(zeros(captured.shape(), captured.dtype().widened())?);
        }
        let history = &call.outputs[call.outputs.len() - carries..];
        let scanned =
            [history, &inputs[carries..arguments], &filled(cotangents, call.outputs, &given)?].concat();
        let (own, carried) = (active.carries.len(), carry.len());
        let step = |entries: &[Array]| {
            let (primals, of_results) = entries[carried..].split_at(arguments);
            let seeds = spread(
                cotangents.len(),
                &[&active.carries[..], &given].concat(),
                &[&entries[..own], of_results].concat(),
            );
            let mut pulled =
                self.pull(0, &[primals, &inputs[arguments..]].concat(), &active.all(), &seeds)?;
            let terms = pulled.split_off(own + active.scanned.len());
            let totals = entries[own..carried].iter().zip(terms).map(|(total, term)| add(total, term));
            pulled.splice(own..own, totals.collect::<Result<Vec<_>>>()?);
            Ok(pulled)
        };
        let kind = Kind::Scan { carries: carried, scanned: scanned.len(), length, reverse: !reverse };
        let results = Self::record(kind, &[carry, scanned].concat(), vec![Box::new(step)])?;
        Ok([&results[..own], &results[carried..][..active.scanned.len()], &results[own..carried]].concat())
    }
}

impl Rules for Control {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let (carries, arguments, inputs) =
            (self.kind.carries(), self.kind.arguments(), &call.inputs[..self.inputs]);
        let active = self.active(inputs, |place| tangents[place].is_some());
        let fixed = filled(tangents, inputs, &active.captured)?;
        if let Kind::Cond = self.kind {
            let branch = |body| Ok(self.push(body, inputs, &active.captured, fixed.clone())?.1);
            return Ok(Self::record(self.kind, &inputs[..1], branches(&branch))?
                .into_iter()
                .map(Some)
                .collect());
        }
        // The tangents of the carry follow it, and those of what is scanned follow that.
        let carried = carries + active.carries.len();
        let primals = |given: &[Array]| {
            [&given[..carries], &given[carried..][..arguments - carries], &inputs[arguments..]].concat()
        };
        let step = |given: &[Array]| {
            let tangents =
                [&given[carries..carried], &given[carried + arguments - carries..], &fixed].concat();
            let (results, pushed) =
                self.push(self.bodies.len() - 1, &primals(given), &active.all(), tangents)?;
            Ok([&results[..carries], &picked(&pushed, &active.carries), &pushed[carries..]].concat())
        };
        let mut functions: Vec<FlatFunction> = vec![Box::new(step)];
        if let Kind::While { .. } = self.kind {
            functions.insert(0, Box::new(|given| self.call(0, &primals(given))));
        }
        let [of_carry, of_scanned] =
            [&active.carries, &active.scanned].map(|places| filled(tangents, inputs, places));
        let both = [&inputs[..carries], &of_carry?, &inputs[carries..arguments], &of_scanned?].concat();
        let results =
            Self::record(self.kind.with_more(active.carries.len(), active.scanned.len()), &both, functions)?;
        let mut pushed = spread(carries, &active.carries, &results[carries..]);
        pushed.extend(results[carried..][..call.outputs.len() - carries].iter().cloned().map(Some));
        Ok(pushed)
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let inexact = |cotangent: &Option<Array>| cotangent.clone().filter(|each| each.dtype().is_inexact());
        let (cotangents, inputs) =
            (cotangents.iter().map(inexact).collect::<Derivatives>(), &call.inputs[..self.inputs]);
        let active = self.active(inputs, |place| wanted[place]);
        let pulled = match self.kind {
            _ if cotangents.iter().all(Option::is_none)
                || !active.all().iter().any(|&place| wanted[place]) =>
            {
                Vec::new()
            }
            Kind::Scan { length, reverse, .. } => {
                self.pull_scan(call, &cotangents, &active, length, reverse)?
            }
            Kind::While { .. } => bail!(
                "[while_loop] It has only forward-mode derivatives (jvp), since the steps to reverse are not known \
                 beforehand. Use scan, or stop_gradient."
            ),
            Kind::Cond => {
                let branch = |body| self.pull(body, inputs, &active.captured, &cotangents);
                Self::record(self.kind, &inputs[..1], branches(&branch))?
            }
        };
        Ok(spread(self.inputs, &active.all(), &pulled))
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let (carries, arguments, inputs) =
            (self.kind.carries(), self.kind.arguments(), &inputs[..self.inputs]);
        let choose = |truths: &Array, first: Vec<Array>, second: &[Array]| {
            let each = |(first, second): (Array, &Array)| {
                astype(
                    select(expand_set(truths, (1..first.ndim()).collect())?, &first, second)?,
                    first.dtype(),
                )
            };
            first.into_iter().zip(second).map(each).collect::<Result<Vec<_>>>()
        };
        let batched = |given: &[Array]| {
            let argument = |(place, array): (usize, &Array)| Batched {
                array: array.clone(),
                is_batched: place < carries || inputs[place].is_batched,
            };
            given
                .iter()
                .enumerate()
                .map(argument)
                .chain(inputs[arguments..].iter().cloned())
                .collect::<Vec<_>>()
        };
        let mut given =
            inputs[..carries].iter().map(|carry| carry.spread(size)).collect::<Result<Vec<_>>>()?;
        match self.kind {
            Kind::Cond if inputs[0].is_batched => {
                choose(&inputs[0].array, self.map(0, inputs, size)?, &self.map(1, inputs, size)?)
            }
            Kind::Cond => Self::record(
                self.kind,
                &[inputs[0].array.clone()],
                branches(&|body| self.map(body, inputs, size)),
            ),
            // It goes on while any member does, and the others keep their carries.
            Kind::While { .. } => {
                let truths = |carry: &[Array]| {
                    self.map(0, &batched(carry), size).map(|mut truths| truths.swap_remove(0))
                };
                let test = |carry: &[Array]| Ok(vec![any(&truths(carry)?, .., false)?]);
                let step =
                    |carry: &[Array]| choose(&truths(carry)?, self.map(1, &batched(carry), size)?, carry);
                Self::record(self.kind, &given, vec![Box::new(test), Box::new(step)])
            }
            Kind::Scan { .. } => {
                for Batched { array, is_batched } in &inputs[carries..arguments] {
                    given.push(if *is_batched { swapaxes(array, 0, 1)? } else { array.clone() });
                }
                let step = |given: &[Array]| self.map(0, &batched(given), size);
                let results = Self::record(self.kind, &given, vec![Box::new(step)])?;
                let stacks = results[carries..self.results.len()].iter().map(|stack| swapaxes(stack, 0, 1));
                results[..carries].iter().cloned().map(Ok).chain(stacks).collect()
            }
        }
    }
}
