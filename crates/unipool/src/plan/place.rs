//! Gives each step the queue that it runs on, choosing a processor for those on the automatic device.
//!
//! A forward pass works out what it would cost to have each value on either processor, transfers included;
//! a backward pass then decides, knowing where each value is read. That is exact for trees, and close for
//! graphs that share values.

use rustc_hash::FxHashMap;
use unipool_ir::{Primitive, Result, Routine};
use unipool_runtime::Residence;

use super::StreamRef;
use super::flat::Flat;
use super::prune::{Graph, Role};
use crate::Device;
use crate::device::first_runtime_stream;
use crate::inspect::speed::{Rates, known_rates};

/// Seconds on the CPU and on the GPU.
type Costs = [f64; 2];
/// For each step that was placed by cost, the two totals that were compared.
pub(super) type Reasons = FxHashMap<usize, Costs>;

pub(super) struct Placement {
    pub(super) streams: Vec<Option<StreamRef>>,
    pub(super) reasons: Reasons,
}

pub(super) fn place(flat: &Flat, residence: &dyn Fn(usize) -> Residence) -> Result<Placement> {
    let requested = || (0..flat.len()).map(|index| flat.node(index).stream.filter(|_| !flat.is_leaf(index)));
    let is_open =
        |stream: Option<crate::Stream>| stream.is_some_and(|stream| stream.runtime_stream().is_none());
    if unipool_runtime::has_lost_gpu() {
        let cpu = first_runtime_stream(Device::Cpu)?;
        let streams = requested()
            .map(|stream| Some(stream?.runtime_stream().filter(|stream| !stream.is_gpu()).unwrap_or(cpu)));
        return Ok(Placement { streams: streams.collect(), reasons: FxHashMap::default() });
    }
    let mut any_is_open = false;
    let streams = requested()
        .inspect(|&stream| any_is_open |= is_open(stream))
        .map(|stream| stream?.runtime_stream())
        .collect();
    let mut placement = Placement { streams, reasons: FxHashMap::default() };
    if any_is_open {
        let open: Vec<bool> = requested().map(is_open).collect();
        if let Some(rates) = known_rates(Device::Cpu).zip(known_rates(Device::Gpu)) {
            Model { graph: &Graph::new(flat, &placement.streams)?, rates: rates.into(), residence }
                .decide(&open, &mut placement)?;
        }
        let cpu = first_runtime_stream(Device::Cpu)?;
        placement
            .streams
            .iter_mut()
            .zip(open)
            .filter(|step| step.1)
            .for_each(|(stream, _)| _ = stream.get_or_insert(cpu));
    }
    Ok(placement)
}

struct Model<'a> {
    graph: &'a Graph<'a>,
    rates: [Rates; 2],
    residence: &'a dyn Fn(usize) -> Residence,
}

impl Model<'_> {
    fn decide(&self, open: &[bool], placement: &mut Placement) -> Result<()> {
        let (graph, streams) =
            (self.graph, [first_runtime_stream(Device::Cpu)?, first_runtime_stream(Device::Gpu)?]);
        let needed = || (0..open.len()).filter(|&index| graph.is_needed(index));
        let mut stored = graph.flat.wanted.to_vec();
        needed()
            .filter(|&index| graph.roles[index] == Role::Alone)
            .flat_map(|index| &graph.inputs[index])
            .for_each(|&input| stored[input] = true);
        // What making each value on a processor costs beyond making it on the cheaper one.
        let mut regrets = vec![[0.0; 2]; open.len()];
        let mut totals = regrets.clone();
        for index in needed() {
            totals[index] = match placement.streams[index] {
                _ if graph.flat.is_leaf(index) => self.leaf_costs(index),
                Some(stream) => [stream.is_gpu(), !stream.is_gpu()]
                    .map(|ruled_out| if ruled_out { f64::INFINITY } else { 0.0 }),
                None => [0, 1].map(|side| {
                    let fetch = |&input: &usize| {
                        let cheapest =
                            regrets[input][side].min(regrets[input][1 - side] + self.transfer(input));
                        cheapest / f64::from(graph.consumers[input])
                    };
                    self.own_cost(index, &self.rates[side], stored[index])
                        + graph.inputs[index].iter().map(fetch).sum::<f64>()
                }),
            };
            regrets[index] = totals[index].map(|total| total - totals[index][0].min(totals[index][1]));
        }
        // Waiting for the GPU is paid once an evaluation, however many results it has.
        let wait = (self.rates[1].round_trip - self.rates[1].launch).max(0.0) / graph.flat.roots.len() as f64;
        graph.flat.roots.iter().for_each(|&root| totals[root][1] += wait);
        let mut read_on = vec![[false; 2]; open.len()];
        for index in needed().rev() {
            if open[index] {
                let costs = [0, 1].map(|side| {
                    totals[index][side] + if read_on[index][1 - side] { self.transfer(index) } else { 0.0 }
                });
                placement.streams[index] = Some(streams[usize::from(costs[1] < costs[0])]);
                placement.reasons.insert(index, costs);
            }
            let sides =
                placement.streams[index].map_or(read_on[index], |stream| [!stream.is_gpu(), stream.is_gpu()]);
            graph.inputs[index]
                .iter()
                .for_each(|&input| read_on[input] = [0, 1].map(|side| read_on[input][side] || sides[side]));
        }
        Ok(())
    }

    /// What it costs for one processor to read what the other has made.
    fn transfer(&self, index: usize) -> f64 {
        self.rates[1].round_trip + self.graph.flat.spec(index).bytes() as f64 / self.rates[1].transfer
    }

    /// A mirror stays, so its cost is spread over as many reads as the bytes have had so far.
    fn leaf_costs(&self, index: usize) -> Costs {
        let Residence { host, gpu, reads } = (self.residence)(index);
        [host, gpu].map(|there| {
            if there || !host && !gpu { 0.0 } else { self.transfer(index) / f64::from(reads.max(1)) }
        })
    }

    /// The step's share of its kernel's time, supposing that it fuses with its neighbours where it can.
    fn own_cost(&self, index: usize, rates: &Rates, stored: bool) -> f64 {
        let (graph, spec) = (self.graph, self.graph.flat.spec(index));
        let inputs = || graph.inputs[index].iter().map(|&input| (graph.roles[input], graph.flat.spec(input)));
        let size = inputs().map(|(_, input)| input.size()).fold(spec.size(), usize::max) as f64;
        let is_fused = matches!(graph.roles[index], Role::Elementwise | Role::Reduction);
        let is_loaded = |role| !is_fused || matches!(role, Role::Given | Role::Alone);
        let loaded: usize =
            inputs().filter(|(role, _)| is_loaded(*role)).map(|(_, input)| input.bytes()).sum();
        let written = if stored || !is_fused { spec.bytes() } else { 0 };
        let product = |inner: usize| {
            2.0 * spec.size() as f64 * inner as f64 / rates.matmul[usize::from(spec.dtype.is_half())]
        };
        let arithmetic = match graph.flat.primitive(index) {
            None | Some(Primitive::View(_) | Primitive::Depends) => return 0.0,
            Some(Primitive::Fill(..) | Primitive::Iota(..)) if !stored => return 0.0,
            Some(Primitive::Routine(routine)) => match (routine, inputs().next_back(), inputs().next()) {
                (Routine::Matmul { .. } | Routine::GatherMatmul { .. }, _, Some((_, a))) => {
                    product(a.shape[a.shape.len() - 1])
                }
                (Routine::Conv(_), Some((_, weight)), _) => product(weight.size() / weight.shape[0].max(1)),
                (
                    Routine::QuantizedMatmul(_)
                    | Routine::GatherQuantizedMatmul(_)
                    | Routine::GatherQuantizedMatmulUntransposed(_),
                    _,
                    Some((_, x)),
                ) => product(x.shape[x.shape.len() - 1]),
                (Routine::Attention(_) | Routine::QuantizedAttention(..), ..) => {
                    product(2 * graph.flat.spec(graph.inputs[index][1]).shape[2])
                }
                // Their cost on a GPU has no model, so they stay on the CPU.
                (Routine::Linalg(_), ..) if std::ptr::eq(rates, &self.rates[1]) => return f64::INFINITY,
                (Routine::Gather(_), ..) => {
                    return rates.launch + 2.0 * spec.bytes() as f64 / rates.bandwidth;
                }
                _ => 4.0 * size * size.max(2.0).log2() / rates.elementwise,
            },
            Some(Primitive::Unary(_) | Primitive::Random(_)) => 4.0 * size / rates.elementwise,
            Some(_) => size / rates.elementwise,
        };
        let starts_kernel =
            !is_fused || inputs().all(|(role, _)| !matches!(role, Role::Elementwise | Role::Reduction));
        f64::from(starts_kernel) * rates.launch + arithmetic.max((loaded + written) as f64 / rates.bandwidth)
    }
}
