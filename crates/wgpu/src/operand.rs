//! How a shader reaches an operand.
//!
//! Every operand is bound as words, or vectors of them. Elements of 8 or 16 bits are written with atomics,
//! which keep their neighbours, unless a thread owns whole words. An operand that is too large for one
//! binding takes several, its *pages*.

use std::fmt::Write;
use std::ops::Range;

use unipool_codegen::{Access, Variant};
use unipool_ir::Dtype;
use unipool_runtime::Memory;

use crate::device::Device;
use crate::memory::Allocation;
use crate::profile::Profile;
use crate::text::library::suffix;

/// The most elements of an operand, with room for 32-bit indices to overshoot.
pub(crate) const MAX_ELEMENTS: usize = (1 << 31) - (1 << 24);

/// Whether one shader reaches all of these operands, each of so many elements of so many bytes.
pub(crate) fn can_bind(device: &Device, operands: impl IntoIterator<Item = (usize, usize)>) -> bool {
    let mut pages = 0;
    operands.into_iter().all(|(elements, size)| {
        let bytes = elements.saturating_mul(size).saturating_add(device.machine.alignment);
        pages += bytes.div_ceil(device.profile.page);
        elements <= MAX_ELEMENTS && bytes <= device.largest_buffer() && pages <= device.bindings()
    })
}

/// How a shader declares one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub dtype: Dtype,
    pub written: bool,
    pub atomic: bool,
    /// The words of one of its vectors.
    words: u8,
    pages: u8,
    /// Whether the shader writes among its bytes through another binding.
    aliased: bool,
    /// The output that takes its place. It is then read through that one's binding, since a compiler may take
    /// different bindings for different memory, and reorder their loads and stores.
    replaced_by: Option<u8>,
}

/// Where an operand lies in its buffer.
#[derive(Clone)]
pub(crate) struct Bound<M> {
    pub memory: M,
    /// The start of its first page.
    pub start: usize,
    /// What a dispatch may touch. Other parts of a slab are other operands'.
    bytes: Range<usize>,
}

/// Bytes of an allocation that a command reads or writes.
#[derive(Clone)]
pub(crate) struct Use {
    allocation: u64,
    bytes: Range<usize>,
    writes: bool,
}

impl Use {
    pub(crate) fn whole(memory: &Allocation, writes: bool) -> Self {
        Self { allocation: memory.id, bytes: 0..usize::MAX, writes }
    }

    /// Whether the order of the two matters.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        self.allocation == other.allocation
            && (self.writes || other.writes)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

impl<M> Bound<M> {
    /// The same bytes of other memory.
    pub(crate) fn moved_to<N>(&self, memory: N) -> Bound<N> {
        Bound { memory, start: self.start, bytes: self.bytes.clone() }
    }
}

impl<'a> Bound<&'a Allocation> {
    pub(crate) fn used_by(&self, binding: &Binding) -> Use {
        Use { allocation: self.memory.id, bytes: self.bytes.clone(), writes: binding.written }
    }

    /// Pages reach as far as they can, so that a bind group serves again when only sizes change.
    pub(crate) fn pages(
        &self,
        binding: &Binding,
        device: &Device,
    ) -> impl Iterator<Item = (&'a Allocation, Range<usize>)> + use<'a> {
        let (&Self { memory, start, .. }, page) = (self, device.profile.page);
        let starts = (start..).step_by(page).take(binding.pages.into());
        starts.map(move |start| (memory, start..memory.size.min(start + page)))
    }
}

impl Binding {
    /// For an operand that threads take in aligned pieces of `grain` bytes, a power of two up to 16.
    pub(crate) fn new(dtype: Dtype, grain: usize, written: bool) -> Self {
        let words = grain.div_ceil(4) as u8;
        Self {
            dtype,
            written,
            atomic: written && grain < 4,
            words,
            pages: 1,
            aliased: false,
            replaced_by: None,
        }
    }

    /// For an input or output of a generated kernel.
    pub(crate) fn of_track(variant: &Variant, track: usize) -> Self {
        let (dtype, access) = variant.tracks[track];
        let width = if access == Access::Packed { variant.width } else { 1 };
        Self::new(dtype, width * dtype.size(), track >= variant.inputs)
    }

    /// Binds these bytes of `memory`, whose start is aligned for a binding.
    pub(crate) fn spanning<'a>(
        self,
        device: &Device,
        memory: &'a dyn Memory,
        bytes: &Range<usize>,
    ) -> (Self, Bound<&'a Allocation>) {
        let page = device.profile.page;
        let start = if bytes.end <= page { 0 } else { bytes.start };
        let pages = u8::try_from((bytes.end - start).div_ceil(page)).unwrap_or(u8::MAX);
        (Self { pages, ..self }, Bound { memory: Allocation::of(memory), start, bytes: bytes.clone() })
    }

    pub(crate) fn note_aliases(bindings: &mut [Self], bound: &[Bound<&Allocation>]) {
        for (reader, place) in bound.iter().enumerate() {
            let own = bindings[reader];
            if own.written {
                continue;
            }
            let read = place.used_by(&own);
            let overwrites = |&other: &usize| bound[other].used_by(&bindings[other]).conflicts_with(&read);
            let writers = || (0..bound.len()).filter(overwrites);
            let is_alike =
                |&other: &usize| bound[other].bytes == place.bytes && bindings[other].words == own.words;
            bindings[reader] = match writers().find(is_alike) {
                Some(output) => Self { pages: 0, replaced_by: Some(output as u8), ..own },
                None => Self { aliased: writers().next().is_some(), ..own },
            };
        }
    }

    /// The places that it takes among a shader's bindings.
    pub(crate) fn buffers(&self) -> usize {
        self.pages.into()
    }

    fn vector(&self) -> &'static str {
        ["u32", "vec2u", "vec4u"][self.words.ilog2() as usize]
    }

    /// The index of the vector that holds element `at`.
    fn vector_at(&self, at: &str) -> String {
        format!("(({at}) >> {}u)", (4 * usize::from(self.words) / self.dtype.size()).ilog2())
    }

    /// Declares operand `index` from binding `*next` on, with the functions that reach its vectors. With
    /// several `members`, those are the vectors of the shader's `member`.
    pub(crate) fn declare(
        &self,
        index: usize,
        next: &mut usize,
        members: usize,
        profile: &Profile,
    ) -> String {
        let (vector, mut text) = (self.vector(), String::new());
        if let Some(output) = self.replaced_by {
            return format!("fn read{index}(at: i32) -> {vector} {{ return read{output}(at); }}\n");
        }
        let name = |page: u8| if page == 0 { format!("m{index}") } else { format!("m{index}_{page}") };
        let access = if self.written || self.aliased { "read_write" } else { "read" };
        let element = if self.atomic { "atomic<u32>" } else { vector };
        let (kind, own) = if members == 1 {
            (format!("array<{element}>"), "")
        } else {
            _ = writeln!(text, "struct Buffer{index} {{ vectors: array<{element}> }}");
            (format!("binding_array<Buffer{index}, {members}>"), "[member].vectors")
        };
        for page in 0..self.pages {
            _ = writeln!(text, "@group(0) @binding({next}) var<storage, {access}> {}: {kind};", name(page));
            *next += 1;
        }
        let per_page = profile.page / (4 * usize::from(self.words));
        let on_page = |statement: &dyn Fn(&str) -> String| {
            if self.pages == 1 {
                return statement(&format!("{}{own}[at]", name(0)));
            }
            let case = |page: u8| {
                let label = if page == 0 { "default".to_owned() } else { format!("case {page}") };
                format!(
                    "{label}: {{ {} }} ",
                    statement(&format!("{}{own}[at & {}]", name(page), per_page - 1))
                )
            };
            format!(
                "switch at >> {}u {{ {} }}",
                per_page.ilog2(),
                (0..self.pages).map(case).collect::<String>()
            )
        };
        let read = on_page(&|at| {
            if self.atomic { format!("return atomicLoad(&{at});") } else { format!("return {at};") }
        });
        _ = writeln!(text, "fn read{index}(at: i32) -> {vector} {{ {read} }}");
        if self.atomic {
            let merge = on_page(&|at| format!("atomicAnd(&{at}, ~mask); atomicOr(&{at}, bits);"));
            _ = writeln!(text, "fn merge{index}(at: i32, mask: u32, bits: u32) {{ {merge} }}");
        } else if self.written {
            let write = on_page(&|at| format!("{at} = value;"));
            _ = writeln!(text, "fn write{index}(at: i32, value: {vector}) {{ {write} }}");
        }
        text
    }

    /// Statements that read `width` elements of operand `index` from `at`, and their values. They fill
    /// whole vectors, or lie within one.
    pub(crate) fn load(&self, index: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        let (size, words, mut statements) = (self.dtype.size(), usize::from(self.words), String::new());
        let (bytes, first) = (size * width, self.vector_at(at));
        for vector in 0..bytes.div_ceil(4 * words) {
            _ = write!(statements, "let {name}_{vector} = read{index}({first} + {vector}); ");
        }
        let word = |word: usize| match words {
            1 => format!("{name}_{word}"),
            _ if bytes < 4 * words => {
                format!("{name}_0[((u32({at}) * {size}u / 4u) & {}u) + {word}u]", words - 1)
            }
            _ => format!("{name}_{}[{}]", word / words, word % words),
        };
        // Less than a word may start anywhere in one.
        let skipped =
            if bytes < 4 { format!("((u32({at}) * {}u) & 31u) + ", 8 * size) } else { String::new() };
        let value = |byte: usize| match size {
            8 => decoded(self.dtype, &word(byte / 4), &word(byte / 4 + 1)),
            _ => decoded(self.dtype, &format!("{} >> ({skipped}{}u)", word(byte / 4), byte % 4 * 8), ""),
        };
        (statements, (0..width).map(|point| value(point * size)).collect())
    }

    /// The same memory, as elements that are words.
    pub(crate) fn as_words(&self) -> Self {
        Self { dtype: Dtype::U32, ..*self }
    }

    /// Whether a thread may write so many elements at once.
    pub(crate) fn can_store(&self, width: usize) -> bool {
        let bytes = width * self.dtype.size();
        self.written
            && if self.atomic { bytes <= 4 } else { bytes.is_multiple_of(4 * usize::from(self.words)) }
    }

    /// Statements that write `values` to operand `index` from element `at`.
    pub(crate) fn store(&self, index: usize, at: &str, values: &[String]) -> String {
        let (size, first) = (self.dtype.size(), self.vector_at(at));
        let encoded = |value: &String| format!("encode_{}({value})", suffix(self.dtype));
        // One word, or two for an element of eight bytes.
        let joined = |values: &[String]| match values {
            [only] => encoded(only),
            _ => {
                let placed = |(point, value)| format!("({} << {}u)", encoded(value), point * 8 * size);
                values.iter().enumerate().map(placed).collect::<Vec<_>>().join(" | ")
            }
        };
        if self.atomic {
            let mask = (1u64 << (8 * size * values.len())) - 1;
            let shift = format!("((u32({at}) * {}u) & 31u)", 8 * size);
            return format!("merge{index}({first}, {mask}u << {shift}, ({}) << {shift});", joined(values));
        }
        let write = |(vector, values): (usize, &[String])| {
            let words: Vec<_> = values.chunks((4 / size).max(1)).map(joined).collect();
            format!("write{index}({first} + {vector}, {}({})); ", self.vector(), words.join(", "))
        };
        values.chunks(4 * usize::from(self.words) / size).enumerate().map(write).collect()
    }
}

/// The value of `dtype` in one word, or in two if it has eight bytes.
pub(crate) fn decoded(dtype: Dtype, low: &str, high: &str) -> String {
    let bits = if dtype.size() == 8 { format!("vec2u({low}, {high})") } else { low.to_owned() };
    format!("decode_{}({bits})", suffix(dtype))
}
