//! Traced functions in files, to be run elsewhere, from either language.
//!
//! The format is the bytes `UNIPOOLF`, a `u32` version, a `u64` length and a checksum of a JSON header,
//! that header, and the elements of each constant; all little-endian.

use serde::{Deserialize, Serialize};
use unipool_ir::{Result, Spec, bail, ensure, error};

use super::compile::TraceCache;
use super::constants::{deduplicate, untransposed};
use super::program::{Operation, Program, pick};
use crate::Array;
use crate::graph::{self, Template, TraceScope};
use crate::io::{Input, Output, Reader, write_elements};

const MAGIC: [u8; 8] = *b"UNIPOOLF";
const VERSION: u32 = 1;
/// The parser of the header takes no deeper nesting.
const MAX_DEPTH: usize = 16;

#[derive(Default, Serialize, Deserialize)]
struct Header {
    metadata: Option<String>,
    /// Each with the checksum of its bytes.
    constants: Vec<(Spec, u32)>,
    traces: Vec<Trace>,
}

/// Its program takes the inputs and then its constants.
#[derive(Serialize, Deserialize)]
struct Trace {
    /// The names of the last inputs, sorted.
    keywords: Vec<String>,
    inputs: Vec<Spec>,
    /// Whether it holds for any shapes of these ranks.
    shapeless: bool,
    /// Whether it was meant to, but has lengths built in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    shape_bound: bool,
    /// Whether other shapes may have traces beside it. Released programs give such a function an example of each.
    #[serde(skip)]
    refits: bool,
    constants: Vec<usize>,
    #[serde(flatten)]
    program: Program,
}

/// The arguments of a call in the order of a trace, and the names of the last ones.
fn in_order(positional: &[Array], named: &[(String, Array)]) -> (Vec<Array>, Vec<String>) {
    let mut named: Vec<_> = named.iter().collect();
    named.sort_by_key(|(name, _)| name);
    let arrays = positional.iter().chain(named.iter().map(|(_, array)| array)).cloned().collect();
    (arrays, named.iter().map(|(name, _)| name.clone()).collect())
}

/// Arguments as a call would be written.
fn signature(inputs: &[Spec], keywords: &[String]) -> String {
    let unnamed = std::iter::repeat_n(String::new(), inputs.len().saturating_sub(keywords.len()));
    let names = unnamed.chain(keywords.iter().map(|name| format!("{name}=")));
    format!(
        "({})",
        Vec::from_iter(names.zip(inputs).map(|(name, spec)| format!("{name}{spec:?}"))).join(", ")
    )
}

impl Trace {
    /// Whether it takes these arguments; with `exactly`, as its own examples.
    fn accepts(&self, inputs: &[Array], keywords: &[String], exactly: bool) -> bool {
        let fits = |(input, spec): (&Array, &Spec)| {
            let alike =
                self.shapeless && !exactly && input.dtype() == spec.dtype && input.ndim() == spec.shape.len();
            alike && input.size() > 0 || input.spec() == spec
        };
        self.keywords == keywords
            && self.inputs.len() == inputs.len()
            && inputs.iter().zip(&self.inputs).all(fits)
    }

    fn apply(&self, inputs: &[Array], constants: &[Array]) -> Result<Vec<Array>> {
        if !self.shapeless {
            graph::Trace::note_fixed_shape();
        }
        self.program.apply([inputs, &pick(constants, &self.constants)?].concat())
    }
}

/// Collects traces of a function, one for each set of example arguments, into one file.
///
/// ```
/// use unipool::transforms::{Exporter, ImportedFunction};
/// use unipool::{Array, ops};
///
/// let folder = tempfile::tempdir().unwrap();
/// let (path, x) = (folder.path().join("double.fn"), [Array::from_slice(&[1, 2], &[2])?]);
/// let mut exporter = Exporter::new(false, None);
/// exporter.trace(|x, _| Ok(vec![ops::multiply(&x[0], 2)?]), &x, &[])?;
/// exporter.save(&path)?;
/// assert_eq!(ImportedFunction::load(&path)?.call(&x, &[])?[0].to_vec::<i32>()?, [2, 4]);
/// # Ok::<(), unipool::Error>(())
/// ```
pub struct Exporter {
    shapeless: bool,
    header: Header,
    constants: Vec<Array>,
}

impl Exporter {
    /// With `shapeless`, a trace serves all shapes of its ranks, unless it has lengths built in.
    pub fn new(shapeless: bool, metadata: Option<String>) -> Self {
        Self { shapeless, header: Header { metadata, ..Header::default() }, constants: Vec::new() }
    }

    /// Traces `function` on placeholders like these arguments. The arrays that it captures are saved too.
    pub fn trace(
        &mut self,
        function: impl FnOnce(&[Array], &[(String, Array)]) -> Result<Vec<Array>>,
        positional: &[Array],
        named: &[(String, Array)],
    ) -> Result<()> {
        let (examples, keywords) = in_order(positional, named);
        let repeats = |trace: &Trace| trace.accepts(&examples, &keywords, trace.refits);
        if self.header.traces.iter().any(repeats) {
            return Err(error!(Runtime, "[export_function] There is a trace for such arguments already."));
        }
        let scope = if self.shapeless { TraceScope::begin_deferring() } else { TraceScope::begin() };
        let inputs: Vec<Array> = examples
            .iter()
            .map(|example| scope.placeholder("export_function", example.spec().clone()))
            .collect();
        let (first, last) = inputs.split_at(positional.len());
        let results =
            function(first, &keywords.iter().cloned().zip(last.iter().cloned()).collect::<Vec<_>>())?;
        let is_shape_bound = scope.is_shape_bound();
        let (template, captured) = Template::capture(&scope, &inputs, &results)?;
        ensure!(!template.communicates, "[export_function] An operation among processes cannot be saved.");
        let (mut operations, mut count) = (Vec::new(), template.parameters.len());
        let (mut constants, mut values) = (Vec::new(), Vec::from_iter(0..count));
        for (constant, value) in captured.into_iter().zip(&mut values[inputs.len()..]) {
            let (stored, transpose) = untransposed(constant)?;
            constants.push(stored);
            if let Some(transpose) = transpose {
                operations.push((Operation::Primitive(transpose), vec![std::mem::replace(value, count)]));
                count += 1;
            }
        }
        let mut program = Program::of(&template, &values, count)?;
        program.operations.splice(..0, operations);
        ensure!(
            program.depth() <= MAX_DEPTH,
            "[export_function] Loops and branches nest more than {MAX_DEPTH} deep."
        );
        let numbers = self.constants.len()..self.constants.len() + constants.len();
        self.constants.extend(constants);
        let constants = numbers.collect();
        let shapeless = self.shapeless && !is_shape_bound && template.is_shape_generic();
        let inputs = examples.iter().map(|example| example.spec().clone()).collect();
        let shape_bound = self.shapeless && !shapeless;
        let refits = scope.has_deferred() || program.convolves();
        self.header.traces.push(Trace {
            keywords,
            inputs,
            shapeless,
            shape_bound,
            refits,
            constants,
            program,
        });
        Ok(())
    }

    /// Writes the traces so far.
    pub fn save<'a>(&mut self, output: impl Into<Output<'a>>) -> Result<()> {
        let (entries, numbers) = deduplicate(&mut self.constants)?;
        self.header.constants = entries;
        for number in self.header.traces.iter_mut().flat_map(|trace| &mut trace.constants) {
            *number = numbers[*number];
        }
        output.into().write(|writer| {
            let text = serde_json::to_vec(&self.header)?;
            let (length, checksum) =
                ((text.len() as u64).to_le_bytes(), crc32fast::hash(&text).to_le_bytes());
            writer.write_all(&[&MAGIC[..], &VERSION.to_le_bytes(), &length, &checksum, &text].concat())?;
            self.constants.iter().try_for_each(|constant| write_elements(writer, constant))
        })
    }
}

/// A function that an [`Exporter`] saved. It runs on the caller's stream, compiled.
pub struct ImportedFunction {
    header: Header,
    constants: Vec<Array>,
    compiled: TraceCache<usize, ()>,
}

impl ImportedFunction {
    /// Reads a file, and refuses it if it is damaged or holds a custom kernel.
    pub fn load(input: impl Into<Input>) -> Result<Self> {
        Self::read(input.into(), false)
    }

    /// Reads a file that may hold custom kernels.
    ///
    /// # Safety
    /// Calling the function runs their code, which can do anything. Each must meet the conditions of
    /// [`MetalKernel::call`](crate::fast::MetalKernel::call), so the file must come from a source that is trusted.
    #[allow(unsafe_code, reason = "it only passes the duty on to its caller")]
    pub unsafe fn load_with_kernels(input: impl Into<Input>) -> Result<Self> {
        Self::read(input.into(), true)
    }

    fn read(input: Input, allow_kernels: bool) -> Result<Self> {
        let mut reader = Reader::open(input)?;
        if reader.take_number::<[u8; 8]>().ok() != Some(MAGIC) {
            return Err(reader.error("it is not a function that unipool exported."));
        }
        match reader.take_number::<u32>()? {
            VERSION => {}
            version => {
                return Err(reader
                    .error(format!("it has format version {version}, and this release knows {VERSION}.")));
            }
        }
        let (length, checksum) = (reader.take_number::<u64>()?, reader.take_number::<u32>()?);
        let text = reader.take_bytes(length)?;
        let damaged = |cause: &dyn std::fmt::Display| reader.error(format!("it is damaged: {cause}"));
        let verify = |bytes: &[u8], checksum| {
            (crc32fast::hash(bytes) == checksum)
                .then_some(())
                .ok_or_else(|| damaged(&"a checksum does not match."))
        };
        verify(&text, checksum)?;
        let header: Header = serde_json::from_slice(&text).map_err(|cause| damaged(&cause))?;
        let kernel = header.traces.iter().find_map(|trace| trace.program.custom_kernel());
        if let Some(name) = kernel.filter(|_| !allow_kernels) {
            return Err(reader.error(format!(
                "it holds the custom kernel {name:?}, whose code can do anything. If you trust the file, pass \
                 allow_kernels=True, or in Rust call load_with_kernels."
            )));
        }
        let (mut constants, mut offset) = (Vec::new(), reader.position);
        for (spec, checksum) in &header.constants {
            reader.validate(spec)?;
            reader.require(offset, spec.bytes() as u64)?;
            constants.push(Array::build(&spec.shape, spec.dtype, |bytes| {
                reader.read_at(offset, bytes).and_then(|()| verify(bytes, *checksum))
            })?);
            offset += spec.bytes() as u64;
        }
        for trace in &header.traces {
            trace.inputs.iter().try_for_each(|spec| reader.validate(spec))?;
            let scope = TraceScope::begin();
            let inputs: Vec<Array> =
                trace.inputs.iter().map(|spec| scope.placeholder("import_function", spec.clone())).collect();
            trace.apply(&inputs, &constants).map_err(|cause| damaged(&cause))?;
        }
        Ok(Self { header, constants, compiled: TraceCache::new(false) })
    }

    /// The text that was saved with it.
    pub fn metadata(&self) -> Option<&str> {
        self.header.metadata.as_deref()
    }

    /// Runs the trace that fits the arguments.
    pub fn call(&self, positional: &[Array], named: &[(String, Array)]) -> Result<Vec<Array>> {
        let (inputs, keywords) = in_order(positional, named);
        let traces = &self.header.traces;
        ensure!(!traces.is_empty(), "[import_function] The file holds no trace.");
        let find = |exactly| traces.iter().position(|trace| trace.accepts(&inputs, &keywords, exactly));
        let Some(number) = find(true).or_else(|| find(false)) else {
            let known: Vec<_> =
                traces.iter().map(|trace| signature(&trace.inputs, &trace.keywords)).collect();
            let given: Vec<_> = inputs.iter().map(|input| input.spec().clone()).collect();
            let cause = if traces.iter().any(|trace| trace.shape_bound) {
                " The function was exported as shapeless, but an operation in it has lengths built in, as a reshape \
                 or a slice has. Give an exporter an example of each shape."
            } else {
                ""
            };
            bail!(
                "[import_function] No trace takes {}. There are: {}.{cause}",
                signature(&given, &keywords),
                known.join(", ")
            );
        };
        Ok(self
            .compiled
            .call(number, &inputs, |inputs| Ok((traces[number].apply(inputs, &self.constants)?, ())))?
            .0)
    }
}
