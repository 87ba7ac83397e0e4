//! Tells each rank of a ring, NCCL or JACCL job who it is and where the others are.

use std::net::{IpAddr, SocketAddr, TcpListener};

use serde_json::json;
use unipool_comm::Devices;

use super::hostfile::{Host, Hostfile};
use super::task::{Task, random};
use super::{Backend, Options, Outcome};

const FIRST_PORT: u16 = 32323;
/// Below those that the system gives to outgoing connections, one of which could take a port before its rank.
const FREE_PORTS: std::ops::Range<u16> = 15000..32000;

/// Hands out ports: one after the other, or for a local job any that are free.
struct Ports {
    next: Option<u32>,
    /// Held until all are chosen, so that none is chosen twice.
    held: Vec<TcpListener>,
}

impl Ports {
    fn at(&mut self, ip: IpAddr) -> Outcome<SocketAddr> {
        let Some(next) = &mut self.next else { return self.free_at(ip) };
        let port = u16::try_from(*next).map_err(|_| "the ports would go past 65535.")?;
        *next += 1;
        Ok(SocketAddr::new(ip, port))
    }

    fn free_at(&mut self, ip: IpAddr) -> Outcome<SocketAddr> {
        loop {
            let port = FREE_PORTS.start + u16::from_le_bytes(random()?) % FREE_PORTS.len() as u16;
            let many_are_left = self.held.len() < FREE_PORTS.len() / 2;
            match TcpListener::bind((ip, port)) {
                Ok(listener) => {
                    self.held.push(listener);
                    return Ok(SocketAddr::new(ip, port));
                }
                Err(cause) if cause.kind() == std::io::ErrorKind::AddrInUse && many_are_left => {}
                Err(cause) => return Err(format!("cannot listen at {ip}: {cause}")),
            }
        }
    }
}

pub(super) fn tasks(
    backend: Backend,
    options: &Options,
    hostfile: &Hostfile,
    shared: &Task,
) -> Outcome<Vec<Task>> {
    let (hosts, mut shared) = (&hostfile.hosts, shared.clone());
    check_reach(if backend == Backend::Ring { hosts } else { &hosts[..1] }, hosts)?;
    let first = options.nccl_port.filter(|_| backend == Backend::Nccl).or(options.starting_port);
    let mut ports = Ports {
        next: first.or((!hostfile.is_local()).then_some(FIRST_PORT)).map(u32::from),
        held: Vec::new(),
    };
    match backend {
        Backend::Ring => {
            let mut addresses = Vec::new();
            for (rank, host) in hosts.iter().enumerate() {
                let ips = host.addresses(rank)?.into_iter();
                let ips = ips.flat_map(|ip| std::iter::repeat_n(ip, options.connections_per_ip.into()));
                let own = ips.map(|ip| ports.at(ip)).collect::<Outcome<Vec<_>>>();
                addresses.push(own.map_err(|cause| format!("host {rank} ({}): {cause}", host.ssh))?);
            }
            shared.files.push(("MLX_HOSTFILE".into(), json!(addresses).to_string()));
        }
        Backend::Nccl => {
            let coordinator = ports.at(hosts[0].addresses(0)?[0])?;
            shared.set("NCCL_HOST_IP", coordinator.ip());
            shared.set("NCCL_PORT", coordinator.port());
            shared.set("MLX_WORLD_SIZE", hosts.len());
            shared.defaults.extend(hostfile.is_local().then(|| ("NCCL_SOCKET_IFNAME".into(), "lo".into())));
        }
        Backend::Jaccl | Backend::JacclRing => {
            let matrix = json!(Vec::from_iter(hosts.iter().map(|host| &host.rdma)));
            Devices::read(&matrix, backend == Backend::JacclRing)?;
            shared.files.push(("MLX_IBV_DEVICES".into(), matrix.to_string()));
            shared.set("MLX_JACCL_COORDINATOR", ports.at(hosts[0].addresses(0)?[0])?);
            if backend == Backend::JacclRing {
                shared.set("MLX_JACCL_RING", 1);
            }
        }
        Backend::Mpi => unreachable!("mpirun starts those ranks"),
    }
    let task = |rank| {
        let mut task = shared.clone();
        task.set("MLX_RANK", rank);
        if backend == Backend::Nccl {
            task.set("CUDA_VISIBLE_DEVICES", gpu_of(hosts, rank));
        }
        task
    };
    Ok((0..hosts.len()).map(task).collect())
}

/// Refuses a listener on loopback that a rank on another machine would have to reach.
fn check_reach(listeners: &[Host], hosts: &[Host]) -> Outcome<()> {
    let is_loopback = |host: &Host| host.addresses(0).ok().map(|ips| ips.iter().any(IpAddr::is_loopback));
    let far = hosts.iter().find(|host| !host.is_local() && is_loopback(host) == Some(false));
    match listeners.iter().position(|host| is_loopback(host) == Some(true)).zip(far) {
        Some((rank, far)) => Err(format!(
            "host {rank} ({}) would listen on loopback, where {} cannot reach it. Give it another address.",
            listeners[rank].ssh, far.ssh
        )),
        None => Ok(()),
    }
}

/// The ranks of a host take its GPUs in turn: here, those that the launcher may see.
fn gpu_of(hosts: &[Host], rank: usize) -> String {
    let host = &hosts[rank];
    let place = hosts[..rank]
        .iter()
        .filter(|other| other.ssh == host.ssh || other.is_local() && host.is_local())
        .count();
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok().filter(|_| host.is_local());
    visible
        .and_then(|list| list.split(',').cycle().nth(place).map(str::to_owned))
        .unwrap_or_else(|| place.to_string())
}
