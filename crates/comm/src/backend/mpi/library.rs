//! Loads an MPI library. Open MPI's ABI and the standard one of MPI 5 differ only in their constants: in
//! both, every handle is as wide as a pointer.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use parking_lot::Mutex;
use unipool_ir::{Dtype, Result, error};

use crate::environment::text;

pub(super) type Handle = usize;
type Request = *mut Handle;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "these mirror C declarations")]
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each field has the type that the standard gives the function.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }?,)* })
            }
        }
    };
}

functions! {
    MPI_Initialized(*mut c_int);
    MPI_Finalized(*mut c_int);
    MPI_Init_thread(usize, usize, c_int, *mut c_int);
    MPI_Query_thread(*mut c_int);
    MPI_Finalize();
    MPI_Abort(Handle, c_int);
    MPI_Error_string(c_int, *mut c_char, *mut c_int);
    MPI_Comm_dup(Handle, *mut Handle);
    MPI_Comm_rank(Handle, *mut c_int);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Comm_set_errhandler(Handle, Handle);
    MPI_Comm_group(Handle, *mut Handle);
    MPI_Group_incl(Handle, c_int, *const c_int, *mut Handle);
    MPI_Comm_create_group(Handle, Handle, c_int, *mut Handle);
    MPI_Isend(*const u8, c_int, Handle, c_int, c_int, Handle, Request);
    MPI_Irecv(*mut u8, c_int, Handle, c_int, c_int, Handle, Request);
    MPI_Iallreduce(*const u8, *mut u8, c_int, Handle, Handle, Handle, Request);
    MPI_Ireduce_scatter_block(*const u8, *mut u8, c_int, Handle, Handle, Handle, Request);
    MPI_Iallgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle, Request);
    MPI_Test(Request, *mut c_int, usize);
    MPI_Cancel(Request);
}

/// Each constant's symbol in Open MPI, and its value in the standard ABI.
const CONSTANTS: [(&str, Handle); 6] = [
    ("ompi_mpi_comm_world", 0x101),
    ("ompi_mpi_errors_return", 0x143),
    ("ompi_mpi_op_sum", 0x21),
    ("ompi_mpi_byte", 0x247),
    ("ompi_mpi_float", 0x210),
    ("ompi_mpi_double", 0x214),
];

pub(super) struct Mpi {
    pub file: String,
    pub functions: Functions,
    pub everyone: Handle,
    pub errors_return: Handle,
    pub sum: Handle,
    pub byte: Handle,
    floats: [Handle; 2],
    /// The level of thread support at which any thread may call, one at a time.
    pub serialized: c_int,
    /// Held during each call. False once the library must not be called any more.
    pub usable: Mutex<bool>,
}

impl Mpi {
    pub(super) fn get() -> Result<&'static Self> {
        static MPI: OnceLock<Result<Mpi>> = OnceLock::new();
        MPI.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let open_mpi = ["libmpi.so.40", "libmpi.40.dylib"];
        let standard = ["libmpi_abi.so.1", "libmpi_abi.1.dylib"];
        let chosen = text("MLX_MPI_LIBNAME");
        // A library works only under its own mpirun.
        let names = match &chosen {
            Some(name) => vec![name.as_str()],
            None if text("PMI_SIZE").is_some() => standard.to_vec(),
            None => [open_mpi, standard].concat(),
        };
        // pip, conda and Homebrew put it beside their mpirun, where the loader does not look.
        let path = std::env::var_os("PATH").unwrap_or_default();
        let beside =
            std::env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("mpirun").exists());
        let folders: Vec<PathBuf> = beside.map(|bin| bin.join("../lib")).collect();
        let mut causes = Vec::new();
        for name in &names {
            let installed = folders.iter().map(|folder| folder.join(name)).filter(|file| file.exists());
            for file in installed.chain([name.into()]) {
                match Self::load(&file) {
                    Ok(mpi) => return Ok(mpi),
                    Err(cause) => causes.push(cause),
                }
            }
        }
        Err(error!(
            Runtime,
            "[distributed] No MPI library could be loaded; MLX_MPI_LIBNAME names one. {}",
            causes.join(" ")
        ))
    }

    fn load(path: &std::path::Path) -> Result<Self, String> {
        let file = path.display().to_string();
        let describe = |cause: libloading::Error| match std::error::Error::source(&cause) {
            Some(source) => format!("{source}."),
            None => format!("{file}: {cause}."),
        };
        // SAFETY: MPI libraries may be loaded at any time. Open MPI's plug-ins need its symbols to be global.
        let library =
            unsafe { Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_GLOBAL) }.map_err(describe)?;
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: only the addresses of these symbols are used.
        let address = |name: &str| Some(unsafe { library.get::<*mut u8>(name) }.ok()?.addr());
        let is_standard = || {
            let (mut major, mut minor) = (0, 0);
            // SAFETY: it writes two integers, and may be called before MPI is initialised.
            unsafe {
                let version = library
                    .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version");
                version.is_ok_and(|version| version(&mut major, &mut minor) == 0) && major == 1
            }
        };
        let (constants, serialized) = match CONSTANTS.map(|constant| address(constant.0)) {
            found if found.iter().all(Option::is_some) => (found.map(Option::unwrap_or_default), 2),
            _ if is_standard() => (CONSTANTS.map(|constant| constant.1), 2048),
            _ => return Err(format!("{file} has neither Open MPI's ABI nor the standard one (libmpi_abi).")),
        };
        let [everyone, errors_return, sum, byte, floats @ ..] = constants;
        let functions = Functions::of(&library).map_err(describe)?;
        Ok(Self {
            file,
            functions,
            everyone,
            errors_return,
            sum,
            byte,
            floats,
            serialized,
            usable: Mutex::new(true),
        })
    }

    /// MPI's type for summing `dtype`, and its size. Integers are left out: their overflow is undefined there.
    pub(super) fn summable(&self, dtype: Dtype) -> Option<(Handle, usize)> {
        match dtype {
            Dtype::F32 | Dtype::C64 => Some((self.floats[0], 4)),
            Dtype::F64 => Some((self.floats[1], 8)),
            _ => None,
        }
    }

    /// Makes one call, while no other thread does.
    pub(super) fn call(&self, call: impl FnOnce(&Functions) -> c_int) -> std::io::Result<()> {
        let usable = self.usable.lock();
        let status =
            if *usable { call(&self.functions) } else { return Err(std::io::Error::other("MPI has ended")) };
        if status == 0 {
            return Ok(());
        }
        let (mut text, mut length) = ([0u8; 1024], 0);
        // SAFETY: it writes at most 512 bytes.
        unsafe { (self.functions.MPI_Error_string)(status, text.as_mut_ptr().cast(), &mut length) };
        Err(std::io::Error::other(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()))
    }

    /// Whether a request has ended. It is then no longer one.
    pub(super) fn test(&self, request: &mut Handle) -> std::io::Result<bool> {
        let mut ended = 0;
        // SAFETY: it updates the request and writes a flag; a null status is ignored in both ABIs.
        self.call(|mpi| unsafe { (mpi.MPI_Test)(request, &mut ended, 0) }).map(|()| ended != 0)
    }
}
