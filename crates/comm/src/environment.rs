//! What a launcher tells each rank, under MLX's names.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use serde_json::Value;
use unipool_ir::{Error, Result, error};

use crate::tcp::handshake::Key;

/// The variable that holds a job's secret.
pub const SECRET: &str = "UNIPOOL_JOB_SECRET";
pub(crate) const TIMEOUT: &str = "UNIPOOL_DISTRIBUTED_TIMEOUT";
/// The variables that describe one job, and must not pass from it to another that it launches.
pub const LAUNCH_VARIABLES: [&str; 8] = [
    "MLX_RANK",
    "MLX_WORLD_SIZE",
    "MLX_HOSTFILE",
    "MLX_JACCL_COORDINATOR",
    "MLX_JACCL_RING",
    "MLX_IBV_DEVICES",
    "NCCL_HOST_IP",
    "NCCL_PORT",
];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// An error in the variable `name`, or in the file that it names.
pub(crate) fn bad(name: &str, cause: impl std::fmt::Display) -> Error {
    error!(Runtime, "[distributed] {name}={}: {cause}", text(name).unwrap_or_default())
}

/// `None` if it is unset or empty.
pub(crate) fn text(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

pub(crate) fn required(name: &str) -> Result<String> {
    text(name).ok_or_else(|| error!(Runtime, "[distributed] {name} is not set. `unipool launch` sets it."))
}

pub(crate) fn number(name: &str) -> Result<usize> {
    required(name)?.parse().map_err(|_| bad(name, "it must be a whole number."))
}

/// This process's rank in a job of `size`.
pub(crate) fn rank(size: usize) -> Result<usize> {
    let rank = number("MLX_RANK")?;
    if rank < size { Ok(rank) } else { Err(bad("MLX_RANK", format!("the job has only {size} ranks."))) }
}

pub(crate) fn timeout() -> Result<Duration> {
    match text(TIMEOUT).map(|seconds| seconds.parse::<f64>()) {
        None => Ok(DEFAULT_TIMEOUT),
        Some(Ok(0.0)) => Ok(Duration::MAX),
        Some(Ok(seconds)) if seconds > 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        Some(_) => Err(bad(TIMEOUT, "it must be a number of seconds, or 0 for no limit.")),
    }
}

pub(crate) fn key(layout: &str) -> Key {
    Key::new(&std::env::var_os(SECRET).unwrap_or_default().into_vec(), layout)
}

/// The JSON in the file that the variable names, or in the variable itself.
pub(crate) fn json(name: &str) -> Result<Value> {
    let value = required(name)?;
    let text = if value.starts_with('[') { Ok(value) } else { std::fs::read_to_string(value) };
    match text.map_err(|cause| bad(name, cause))?.trim_start_matches('\u{feff}').trim() {
        // What MLX's launcher writes for a single rank.
        "" => Ok(Value::Null),
        text => serde_json::from_str(text).map_err(|cause| bad(name, format!("it is not JSON: {cause}."))),
    }
}

/// Reads `host:port`. An IPv6 address may do without its brackets.
pub(crate) fn address(text: &str) -> Result<SocketAddr, String> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    let (host, port) =
        parts.filter(|parts| parts.1 != 0).ok_or_else(|| format!("{text:?} is not ip:port."))?;
    let mut found = (host.trim_matches(['[', ']']), port)
        .to_socket_addrs()
        .map_err(|cause| format!("{text:?}: {cause}."))?;
    found.next().ok_or_else(|| format!("{text:?} has no address."))
}
