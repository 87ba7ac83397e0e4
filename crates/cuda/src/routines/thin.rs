//! Products of a few rows with weights in 16 bits or fewer, which are bound by reading the weights.

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Format, Layout, Mode, Result};
use unipool_runtime::Operand;

use crate::arguments::Arguments;
use crate::bundle::{Bundle, Footprint, Kind, Member};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;
use crate::source::{File, Module, element_type};

/// How many bytes of weights are fetched into the cache while the kernels before are still running.
const AHEAD: usize = 4 << 20;
/// The most products in a bundle: those for queries, keys and values.
const ROOM: usize = 3;

pub(super) fn supports(device: &Device, dtype: Dtype, x: &Layout, weights: &Layout) -> bool {
    device.capability >= 80
        && dtype.is_half()
        && x.shape.iter().chain(&weights.shape).all(|&length| length < 1 << 28)
}

/// How weights are stored; `None` is plain floats.
pub(crate) fn with_format(module: Module, format: Option<Format>, aligned: bool) -> Module {
    let (bits, group) = format.map_or((16, 8), |format| (format.bits(), format.group_size()));
    let affine = format.is_some_and(|format| format.mode() == Mode::Affine);
    module.with("BITS", bits).with("GROUP", group).with("AFFINE", affine).with("ALIGNED", aligned)
}

pub(crate) fn module(dtype: Dtype, format: Option<Format>, [bands, tiles]: [usize; 2]) -> Module {
    with_format(Module::new(File::Thin, []).of(dtype), format, true)
        .with("BANDS", bands)
        .with("TILES", tiles)
        .with("ROOM", ROOM)
}

/// The weights of a product, each row of which gives one column.
pub(super) struct Weights<'a> {
    pub format: Option<Format>,
    /// The codes or floats, and then any scales and biases.
    pub parts: &'a [Operand<'a>],
}

impl Weights<'_> {
    /// The weights that a lane takes at a time.
    fn chunk(&self) -> usize {
        self.format.map_or(8, |format| format.group_size().min(32))
    }

    fn bits(&self) -> usize {
        self.format.map_or(16, Format::bits)
    }

    /// The arguments up to the output, for these `codes` in rows that are `stride` weights apart.
    fn arguments(&self, codes: &Operand, stride: usize, x: Option<&Operand>, output: &Operand) -> Arguments {
        let weights = Arguments::default().arrays([Some(codes), self.parts.get(1), self.parts.get(2)]);
        weights.sizes([stride / self.chunk()]).arrays([x, Some(output)])
    }

    /// The values of contiguous, quantized weights.
    pub(super) fn decode<'a>(
        &self,
        on: Launcher<'a>,
        dtype: Dtype,
        shape: [usize; 2],
    ) -> Result<Operand<'a>> {
        let (values, chunks) = (temporary(on.scratch, dtype, &shape)?, shape[0] * shape[1] / self.chunk());
        let arguments =
            self.arguments(&aligned(on, &self.parts[0])?, 0, None, &values).sizes([0, chunks, 0, 0, 0, 0]);
        on.threads(&module(dtype, self.format, [1, 1]), c"decode_weights", chunks, &arguments)
            .map(|()| values)
    }
}

/// A contiguous operand, or a copy if its address is not a multiple of 16.
fn aligned<'a>(on: Launcher<'a>, operand: &Operand<'a>) -> Result<Operand<'a>> {
    if address(operand).is_multiple_of(16) {
        return Ok(operand.clone());
    }
    let copy = temporary(on.scratch, operand.dtype, &operand.layout.shape)?;
    on.copy(operand, &copy).map(|()| copy)
}

/// `x × wᵀ`, or with two index operands those products of their stacks. Rows start at multiples of 16 bytes
/// unless the operand is contiguous.
pub(super) fn multiply(
    on: Launcher,
    x: &Operand,
    weights: &Weights,
    indices: Option<([&Operand; 2], &Report)>,
    output: &Operand,
) -> Result<()> {
    let last_two = |operand: &Operand| {
        let Layout { shape, strides, .. } = &operand.layout;
        (shape[shape.len() - 2], shape[shape.len() - 1], strides[shape.len() - 2].unsigned_abs())
    };
    let ((height, depth, x_stride), (width, _, stride)) = (last_two(x), last_two(&weights.parts[0]));
    let (stride, chunks) = (if weights.format.is_some() { depth } else { stride }, depth / weights.chunk());
    let (products, warps_at_once) =
        (output.layout.size() / (height * width), on.device.machine.resident / 32);

    // With more rows than one tile, reading them again in every block would cost more than the weights.
    let tiles = height.div_ceil(8).next_power_of_two().min(4);
    let bands = if tiles > 1 && width >= warps_at_once / 4 { 2 } else { 1 };
    let mut module = module(x.dtype, weights.format, [bands, tiles]);
    // The warps that share `steps` evenly, if there may be `most`.
    let sharing = |steps: usize, most: usize| steps.div_ceil(steps.div_ceil(most));
    let to_fill = |blocks: usize| (warps_at_once / 2 / (blocks * products)).next_power_of_two().max(4);
    // For one row of `x`, the rows of packed weights in each block if one wave of blocks is to take them all.
    let in_one_wave = |width: usize, warps: usize| {
        (width * products).div_ceil(warps_at_once / 64 * (16 / warps).max(1)).next_multiple_of(4).min(64)
    };
    // The rows of weights in a block, its warps, and the sums that each leaves for one such row.
    let (block_rows, warps, sums) = if height == 1 {
        let (steps, lines) = (chunks.div_ceil(32), if (5..16).contains(&weights.bits()) { 2 } else { 4 });
        module = module.with("LINES", lines);
        if weights.format.is_none() {
            (lines, sharing(steps, to_fill(width.div_ceil(lines)).min(8)), 8)
        } else {
            let warps = sharing(steps, 16);
            (in_one_wave(width, warps), warps, 8)
        }
    } else {
        let unroll = match weights.bits() {
            16 => 4 / bands,
            ..=4 => 2 / bands,
            _ => 1,
        };
        let most = to_fill(height.div_ceil(8 * tiles) * width.div_ceil(16 * bands)).min(if tiles > 1 {
            8
        } else {
            16
        });
        (16 * bands, sharing(chunks.div_ceil(4 * unroll), most), height.min(8 * tiles))
    };
    let blocks = |width: usize, block_rows: usize| height.div_ceil(8 * tiles) * width.div_ceil(block_rows);
    let shared = |block_rows: usize| block_rows * warps * sums * size_of::<f32>();

    let (codes, x) = (aligned(on, &weights.parts[0])?, aligned(on, x)?);
    let early_rows = width.min(8 * AHEAD / (depth * weights.bits()));
    let mut arguments =
        weights.arguments(&codes, stride, Some(&x), output).sizes([height, chunks, x_stride, early_rows]);
    if let Some(([left, right], report)) = indices {
        let lengths = [&x, &codes].map(|stack| stack.layout.shape[0] as u64);
        arguments = arguments.words([address(left), lengths[0], address(right), lengths[1], report.address]);
        module = module.with("INDEX", element_type(left.dtype));
    }
    let inputs = [&x, &codes]
        .into_iter()
        .chain(&weights.parts[1..])
        .chain(indices.into_iter().flat_map(|(both, _)| both));
    let function = on.device.hand_written(&module, c"multiply_thin")?;
    let launch = Bundle::new(
        Kind { function, room: ROOM, threads: 32 * warps, layers: products },
        Member {
            blocks: blocks(width, block_rows),
            shared: shared(block_rows),
            arguments: arguments.sizes([width, block_rows]),
        },
        Footprint::new(inputs, [output]),
    );
    on.start_bundled(launch, |members| {
        if height > 1 || weights.format.is_none() {
            return;
        }
        let block_rows =
            in_one_wave(members.iter_mut().map(|member| weight_rows(member)[0] as usize).sum(), warps);
        for member in members {
            let [width, rows] = weight_rows(member);
            *rows = block_rows as u64;
            (member.blocks, member.shared) = (blocks(*width as usize, block_rows), shared(block_rows));
        }
    })
}

/// The rows of a product's weights, and how many of them a block takes.
fn weight_rows(member: &mut Member) -> &mut [u64; 2] {
    member.arguments.as_words_mut().last_chunk_mut().expect("a product has these arguments")
}
