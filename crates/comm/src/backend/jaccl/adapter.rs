//! An RDMA device: opening it by name, and choosing its address.

use std::ffi::{CStr, c_int};
use std::io;

use unipool_ir::{Result, error};

use super::verbs::{Context, Gid, Opaque, Port, Verbs};
use crate::environment;

/// The one port of each device that is used.
pub(super) const PORT: u8 = 1;

pub(super) fn failed(action: &str) -> unipool_ir::Error {
    error!(Runtime, "RDMA cannot {action}: {}.", io::Error::last_os_error())
}

/// The object that a call of the library made, or the error of its `action`.
pub(super) fn made<T>(object: *mut T, action: &str) -> Result<*mut T> {
    if object.is_null() { Err(failed(action)) } else { Ok(object) }
}

/// An open adapter. Like everything made on it, it lasts as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Adapter {
    pub verbs: &'static Verbs,
    pub context: *mut Context,
    pub domain: Opaque,
    pub gid: (u8, Gid),
    pub lid: u16,
    pub mtu: c_int,
}

impl Adapter {
    pub(super) fn open(name: &str) -> Result<Self> {
        let (verbs, mut count, mut port) = (Verbs::get()?, 0, Port::default());
        // SAFETY: the list has that many devices, whose names are strings, and is freed after its last use.
        let context = unsafe {
            let list = made((verbs.ibv_get_device_list)(&mut count), "list its devices")?;
            let devices = std::slice::from_raw_parts(list, count as usize);
            let name_of =
                |&device| CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_string_lossy().into_owned();
            let names: Vec<String> = devices.iter().map(name_of).collect();
            let context =
                names.iter().position(|known| known == name).map(|at| (verbs.ibv_open_device)(devices[at]));
            (verbs.ibv_free_device_list)(list);
            let context = context
                .ok_or_else(|| error!(Runtime, "There is no RDMA device {name:?}, only {names:?}."))?;
            made(context, &format!("open {name}"))?
        };
        const ACTIVE: c_int = 4;
        // SAFETY: it writes one description.
        if unsafe { (verbs.ibv_query_port)(context, PORT, &mut port) } != 0 || port.state != ACTIVE {
            return Err(error!(Runtime, "The link of the RDMA device {name} is down."));
        }
        let query = |index: c_int| {
            let mut gid = Gid::default();
            // SAFETY: it writes one address.
            (unsafe { (verbs.ibv_query_gid)(context, PORT, index, &mut gid) } == 0)
                .then_some((index as u8, gid))
        };
        let gid = choose_gid(&Vec::from_iter((0..port.gids.min(256)).filter_map(query)))?;
        // SAFETY: the context is open.
        let domain = made(unsafe { (verbs.ibv_alloc_pd)(context) }, "make a protection domain")?;
        Ok(Self { verbs, context, domain, gid, lid: port.lid, mtu: port.mtu })
    }
}

/// The entry of an IPv4 address if there is one, and of its entries the last, which is the routable kind.
fn choose_gid(table: &[(u8, Gid)]) -> Result<(u8, Gid)> {
    const CHOICE: &str = "UNIPOOL_RDMA_GID";
    if environment::text(CHOICE).is_some() {
        let index = environment::number(CHOICE)?;
        let entry = table.iter().find(|entry| usize::from(entry.0) == index);
        return entry.copied().ok_or_else(|| environment::bad(CHOICE, "the device has no such entry."));
    }
    let ipv4 = table.iter().find(|entry| std::net::Ipv6Addr::from(entry.1.0).to_ipv4_mapped().is_some());
    let chosen = ipv4.and_then(|first| table.iter().rfind(|entry| entry.1 == first.1)).or(table.first());
    Ok(chosen.copied().unwrap_or_default())
}
