//! Python's buffer protocol, in both directions.

use std::ffi::{CStr, c_int};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use unipool::bridge::Exported;
use unipool::{Array, Dtype};

use super::{Source, row_major_strides};
use crate::error::{Outcome, raise};
use crate::interpreter::{Owner, waiting};
use crate::signals;

/// The `struct` module's code for each of [`Dtype::ALL`]. It has none for bfloat16.
const FORMATS: [&CStr; 14] =
    [c"?", c"B", c"H", c"I", c"Q", c"b", c"h", c"i", c"q", c"e", c"f", c"d", c"bfloat16", c"Zf"];

/// A view that has been lent to us. PyO3's own type for this refuses views without axes.
struct Lent(Box<ffi::Py_buffer>);

// SAFETY: a view is plain data, and is released only with the interpreter attached.
unsafe impl Send for Lent {}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: the view was filled by `PyObject_GetBuffer`, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

/// What the object lends, or `None` if it does not know the protocol.
pub(super) fn describe(object: &Bound<'_, PyAny>) -> Outcome<Option<Source>> {
    // SAFETY: the object is alive.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    let py = object.py();
    let numpy_dtype = object.getattr_opt(intern!(py, "dtype"))?;
    let kind = numpy_dtype.as_ref().and_then(|dtype| dtype.getattr(intern!(py, "kind")).ok());
    if let Some((dtype, kind)) = numpy_dtype.zip(kind) {
        if kind.eq("V")? && dtype.getattr("name")?.eq("bfloat16")? {
            // The protocol cannot carry the dtypes of ml_dtypes.
            let bits = borrow(&object.call_method1("view", ("uint16",))?)?;
            return Ok(Some(Source { dtype: Dtype::BF16, ..bits }));
        }
        // As scalars, these would lend their bytes as if each were a number.
        if kind.eq("M")? || kind.eq("m")? {
            raise!(PyValueError, "[array] No dtype holds dates or durations, such as {dtype}.");
        }
    }
    borrow(object).map(Some)
}

fn borrow(object: &Bound<'_, PyAny>) -> Outcome<Source> {
    let py = object.py();
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is alive, and the view stays at one address until it is released.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, ffi::PyBUF_RECORDS_RO) } != 0 {
        return Err(PyErr::fetch(py).into());
    }
    let lent = Lent(view);
    let (view, size) = (&*lent.0, lent.0.itemsize as usize);
    // SAFETY: a filled view has null or a C string for its format, and null or `ndim` values for these.
    let (format, [shape, strides]) = unsafe {
        let per_axis = |values: *mut isize| {
            values.as_ref().map(|_| std::slice::from_raw_parts(values, view.ndim as usize))
        };
        (
            if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) },
            [view.shape, view.strides].map(per_axis),
        )
    };
    let format = format.to_string_lossy();
    let of_size = |dtypes: &[Dtype]| dtypes.iter().copied().find(|dtype| dtype.size() == size);
    let code = format.trim_start_matches(['@', '=', '<', '>', '!']);
    let dtype = match code {
        "b" | "h" | "i" | "l" | "q" | "n" => of_size(&[Dtype::I8, Dtype::I16, Dtype::I32, Dtype::I64]),
        "B" | "H" | "I" | "L" | "Q" | "N" | "c" => of_size(&[Dtype::U8, Dtype::U16, Dtype::U32, Dtype::U64]),
        "e" | "f" | "d" => of_size(&[Dtype::F16, Dtype::F32, Dtype::F64]),
        "?" => of_size(&[Dtype::Bool]),
        "bfloat16" => of_size(&[Dtype::BF16]),
        "Zf" | "Zd" | "F" | "D" if size == 8 || size == 16 => Some(Dtype::C64),
        _ => None,
    };
    let Some(dtype) = dtype else {
        raise!(PyValueError, "[array] No dtype holds elements of the buffer format {format:?}.");
    };
    let shape: unipool::Shape = shape.unwrap_or_default().iter().map(|&length| length as usize).collect();
    Ok(Source {
        address: view.buf.expose_provenance(),
        on_cuda: false,
        writable: view.readonly == 0,
        dtype,
        complex128: size == 16,
        swapped: size > 1 && format.starts_with(['>', '!']),
        byte_strides: strides.map_or_else(|| row_major_strides(&shape, size), Into::into),
        shape,
        owner: Owner::new(lent),
    })
}

/// NumPy's bfloat16, if ml_dtypes is installed.
pub fn numpy_bfloat16(py: Python<'_>) -> PyResult<Option<&Py<PyAny>>> {
    static TYPE: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
    let find = || match py.import("ml_dtypes") {
        Err(error) if error.is_instance_of::<PyImportError>(py) => Ok(None),
        // A handler may have run during the import.
        module => module
            .or_else(|error| signals::insist(py, error))?
            .getattr("bfloat16")
            .map(|class| Some(class.unbind())),
    };
    TYPE.get_or_try_init(py, find).map(Option::as_ref)
}

/// What a view that we have lent points into.
struct Loan {
    exported: Exported,
    shape: Vec<isize>,
    strides: Vec<isize>,
}

/// Fills `view` with the bytes of `array`, whose Python object is `object`.
pub fn lend(
    object: &Bound<'_, PyAny>,
    array: &Array,
    view: &mut ffi::Py_buffer,
    flags: c_int,
) -> Outcome<()> {
    let (asks, dtype) = (|flag| flags & flag == flag, array.dtype());
    view.obj = null_mut();
    if dtype == Dtype::BF16 && asks(ffi::PyBUF_FORMAT) && numpy_bfloat16(object.py())?.is_some() {
        // NumPy tries this protocol first, and goes on to `__array__` only if it is refused.
        raise!(PyBufferError, "bfloat16 has no buffer format: use numpy.asarray, or view it as uint16");
    }
    let exported = waiting(object.py(), || array.export_to_host())?;
    if asks(ffi::PyBUF_WRITABLE) && !exported.memory.writable {
        raise!(PyBufferError, "the array's memory is read-only");
    }
    let size = dtype.size();
    let mut loan = Box::new(Loan {
        shape: array.shape().iter().map(|&length| length as isize).collect(),
        strides: match exported.layout.is_contiguous() {
            true => row_major_strides(array.shape(), size).to_vec(),
            false => exported.layout.strides.iter().map(|stride| stride * size as isize).collect(),
        },
        exported,
    });
    let Exported { memory, layout } = &loan.exported;
    *view = ffi::Py_buffer {
        buf: with_exposed_provenance_mut(memory.address as usize + layout.offset * size),
        len: array.nbytes() as isize,
        itemsize: size as isize,
        readonly: (!memory.writable).into(),
        ndim: array.ndim() as c_int,
        format: if asks(ffi::PyBUF_FORMAT) {
            FORMATS[dtype as usize].as_ptr().cast_mut()
        } else {
            null_mut()
        },
        shape: loan.shape.as_mut_ptr(),
        strides: loan.strides.as_mut_ptr(),
        ..ffi::Py_buffer::new()
    };
    let orders = [
        (b'C', asks(ffi::PyBUF_C_CONTIGUOUS) || !asks(ffi::PyBUF_STRIDES)),
        (b'F', asks(ffi::PyBUF_F_CONTIGUOUS)),
        (b'A', asks(ffi::PyBUF_ANY_CONTIGUOUS)),
    ];
    // SAFETY: the view is filled.
    let is_in_order = |order: u8| unsafe { ffi::PyBuffer_IsContiguous(&raw const *view, order as _) } != 0;
    if orders.iter().any(|&(order, needed)| needed && !is_in_order(order)) {
        raise!(PyBufferError, "the array is not contiguous in the order that was asked for");
    }
    if !asks(ffi::PyBUF_STRIDES) {
        view.strides = null_mut();
    }
    if !asks(ffi::PyBUF_ND) {
        (view.shape, view.ndim) = (null_mut(), 1);
    }
    view.internal = Box::into_raw(loan).cast();
    view.obj = object.clone().into_ptr();
    Ok(())
}

/// Ends a loan.
///
/// # Safety
/// `view` was filled by [`lend`], and is not used again.
pub unsafe fn take_back(view: &mut ffi::Py_buffer) {
    // SAFETY: `lend` put a boxed loan there.
    drop(unsafe { Box::from_raw(view.internal.cast::<Loan>()) });
}
