//! The four back ends, and the choice among them.

mod exit;
mod jaccl;
mod mpi;
#[cfg(feature = "cuda")]
pub(crate) mod nccl;
pub(crate) mod ring;

use std::fmt;
use std::str::FromStr;

pub use jaccl::{Devices, SideChannel, SideChannelFactory};
use parking_lot::ReentrantMutex;
use unipool_ir::{Error, Result, error};
use unipool_runtime::Stream;

use crate::algorithm::Host;
use crate::environment::text;
use crate::group::Group;

/// A way to connect processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The one that the launcher has prepared.
    Any,
    /// NVIDIA's library, on the CUDA stream.
    Nccl,
    /// TCP, with nothing to install.
    Ring,
    /// Open MPI, or a library with the standard ABI of MPI 5.
    Mpi,
    /// RDMA verbs.
    Jaccl,
}

const NAMES: [(Backend, &str); 5] = [
    (Backend::Any, "any"),
    (Backend::Nccl, "nccl"),
    (Backend::Ring, "ring"),
    (Backend::Mpi, "mpi"),
    (Backend::Jaccl, "jaccl"),
];

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = NAMES.iter().find(|known| known.1 == name).map(|known| known.0);
        known.ok_or_else(|| {
            error!(Value, "[distributed] The backend is any, mpi, nccl, ring or jaccl, not {name:?}.")
        })
    }
}

impl Backend {
    /// Whether its library can be loaded here. That does not say that a job has been launched.
    pub fn is_available(self) -> bool {
        match self {
            Self::Any | Self::Ring => true,
            #[cfg(feature = "cuda")]
            Self::Nccl => unipool_cuda::nccl::load().is_ok(),
            #[cfg(not(feature = "cuda"))]
            Self::Nccl => false,
            Self::Mpi => mpi::is_available(),
            Self::Jaccl => jaccl::is_available(),
        }
    }

    /// The back ends that a launcher has prepared, each with the variable that shows it.
    fn launched() -> impl Iterator<Item = (Self, &'static str)> {
        let signs = [
            (Self::Nccl, "NCCL_HOST_IP"),
            (Self::Ring, "MLX_HOSTFILE"),
            (Self::Mpi, "OMPI_COMM_WORLD_SIZE"),
            (Self::Mpi, "PMI_SIZE"),
            (Self::Mpi, "PMIX_RANK"),
            (Self::Jaccl, "MLX_JACCL_COORDINATOR"),
            (Self::Jaccl, "MLX_IBV_DEVICES"),
            (Self::Nccl, "MLX_WORLD_SIZE"),
        ];
        let counts = |name| match name {
            // NCCL's address alone does not describe a job.
            "NCCL_HOST_IP" => text("MLX_WORLD_SIZE").is_some(),
            // Open MPI gives a rank to a lone process in which any library starts it, and children inherit that.
            "PMIX_RANK" => text("OMPI_MCA_ess").is_none_or(|start| start != "singleton"),
            _ => true,
        };
        signs.into_iter().filter(move |&(_, name)| text(name).is_some() && counts(name))
    }
}

/// A back end's connections, in a job of several ranks.
pub(crate) struct Connected {
    pub host: Host,
    #[cfg(feature = "cuda")]
    pub nccl: Option<&'static nccl::Nccl>,
}

impl From<Host> for Connected {
    fn from(host: Host) -> Self {
        Self {
            host,
            #[cfg(feature = "cuda")]
            nccl: None,
        }
    }
}

/// The group of all ranks, connected at the first call; `None` is a group of one.
///
/// `first_stream` gives the default stream of the GPU (`true`) or of the CPU.
pub fn init(
    backend: Backend,
    strict: bool,
    side_channel: Option<SideChannelFactory>,
    first_stream: &dyn Fn(bool) -> Result<&'static Stream>,
) -> Result<Option<&'static Group>> {
    type Outcomes = Vec<(Backend, Result<Option<&'static Group>>)>;
    // Reentrant, since a side channel or a signal handler may call this.
    static OUTCOMES: ReentrantMutex<std::cell::RefCell<Outcomes>> =
        ReentrantMutex::new(std::cell::RefCell::new(Vec::new()));
    let outcomes = OUTCOMES.lock();
    let fits = |other: Backend| backend == Backend::Any || backend == other;
    if let Some((_, outcome)) = outcomes.borrow().iter().find(|known| fits(known.0)) {
        return outcome.clone();
    }
    let Some((chosen, _)) = Backend::launched().find(|sign| fits(sign.0)) else {
        // Going on alone would train on a part of the data without a word.
        return match Backend::launched().find(|sign| text(sign.1).is_none_or(|size| size != "1")) {
            Some((other, sign)) => Err(error!(
                Runtime,
                "[distributed] The {backend} backend was asked for, but this job was launched for {other}: {sign} is set."
            )),
            None if strict => Err(error!(
                Runtime,
                "[distributed] strict=True, but no launcher has prepared this process (backend: {backend}). Start it \
                 with `unipool launch`."
            )),
            None => Ok(None),
        };
    };
    unipool_runtime::ensure_not_forked()?;
    let host_stream = first_stream(false)?;
    let place = outcomes.borrow().len();
    outcomes
        .borrow_mut()
        .push((chosen, Err(error!(Runtime, "[distributed] An earlier init has not finished."))));
    let connected = match chosen {
        #[cfg(feature = "cuda")]
        Backend::Nccl => nccl::connect(&|| first_stream(true)),
        #[cfg(not(feature = "cuda"))]
        Backend::Nccl => Err(error!(Runtime, "[distributed] This build has the `cuda` feature off.")),
        Backend::Mpi => mpi::connect(),
        Backend::Jaccl => jaccl::connect(side_channel),
        Backend::Any | Backend::Ring => ring::connect(),
    };
    let outcome = connected.map(|connected| connected.map(|connected| Group::of_all(connected, host_stream)));
    // Only this call raises what interrupted it.
    outcomes.borrow_mut()[place].1 = outcome.clone().map_err(|cause| error!(Runtime, "{cause}"));
    outcome
}
