//! The hosts of a job, from a list of names or from a file in the format of MLX's launcher.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use clap::ValueEnum;
use serde_json::{Map, Value, json};
use unipool_comm::Devices;

use super::{Backend, Outcome};

#[derive(Debug, PartialEq)]
pub(super) struct Host {
    /// What ssh knows it by.
    pub ssh: String,
    pub ips: Vec<IpAddr>,
    /// The devices that lead to each rank.
    pub rdma: Vec<Value>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Hostfile {
    pub hosts: Vec<Host>,
    pub backend: Option<Backend>,
    pub envs: Vec<String>,
    /// Fields that mean nothing here: notes, or typing errors.
    pub unknown: Vec<String>,
}

/// Checks the hostfile at `path`, and gives it as JSON with every field. An error names the entry at fault.
pub fn check_hostfile(path: &Path) -> Result<String, String> {
    Hostfile::read(path).map(|hostfile| hostfile.to_json().to_string())
}

pub(super) fn in_file(path: Option<&Path>, cause: &str) -> String {
    path.map_or_else(|| cause.to_owned(), |path| format!("{}: {cause}", path.display()))
}

impl Host {
    pub(super) fn is_local(&self) -> bool {
        matches!(self.ssh.to_ascii_lowercase().as_str(), "127.0.0.1" | "localhost" | "::1")
    }

    /// Where its rank may listen: at its `ips`, or else at its name, if that is an address.
    pub(super) fn addresses(&self, rank: usize) -> Outcome<Vec<IpAddr>> {
        if !self.ips.is_empty() {
            return Ok(self.ips.clone());
        }
        let name = self.ssh.rsplit('@').next().unwrap_or_default();
        if name.eq_ignore_ascii_case("localhost") {
            return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        }
        name.parse().map(|ip| vec![ip]).map_err(|_| {
            let remedy = "name it by one, or give it \"ips\" in a hostfile";
            format!("host {rank} ({}) needs an IP address to listen at: {remedy}.", self.ssh)
        })
    }

    fn named(ssh: &str) -> Outcome<Self> {
        // What starts with a dash would be an option to ssh or mpirun, and a comma separates hosts there.
        let is_plain = |letter: char| match letter.is_ascii() {
            true => letter.is_alphanumeric() || "._-@:%/[]+".contains(letter),
            false => !letter.is_whitespace() && !letter.is_control(),
        };
        if ssh.is_empty() || ssh.starts_with('-') || !ssh.chars().all(is_plain) {
            return Err(format!("{ssh:?} is not the name of a host."));
        }
        Ok(Self { ssh: ssh.into(), ips: Vec::new(), rdma: Vec::new() })
    }

    fn parse(entry: &Value) -> Outcome<Self> {
        let fields = entry
            .as_object()
            .ok_or_else(|| format!("{entry} is not like {{\"ssh\": \"name\", \"ips\": [...]}}."))?;
        let mut host = match fields.get("ssh") {
            Some(Value::String(name)) => Self::named(name.trim())?,
            Some(other) => return Err(format!("\"ssh\" is {other}, not the name of a host.")),
            None => return Err(format!("{entry} has no \"ssh\".")),
        };
        let read_ip = |ip: &Value| ip.as_str()?.trim().parse().ok();
        host.ips = list(fields, "ips", "an IP address without a port", read_ip)?;
        host.rdma = list(fields, "rdma", "null or the name of a device", |entry| {
            Devices::names(entry).map(|_| entry.clone())
        })?;
        Ok(host)
    }
}

/// The items of a field that may be missing.
fn list<T>(
    fields: &Map<String, Value>,
    name: &str,
    expected: &str,
    read: impl Fn(&Value) -> Option<T>,
) -> Outcome<Vec<T>> {
    let read = |item| read(item).ok_or_else(|| format!("{item} in \"{name}\" is not {expected}."));
    match fields.get(name) {
        None | Some(Value::Null) => Ok(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(read).collect(),
        Some(other) => Err(format!("\"{name}\" is {other}, not a list.")),
    }
}

fn unknown<'a>(object: &'a Value, known: &'a [&str]) -> impl Iterator<Item = &'a String> {
    object.as_object().into_iter().flat_map(Map::keys).filter(|key| !known.contains(&key.as_str()))
}

impl Hostfile {
    pub(super) fn of_names(names: &str, repeats: usize) -> Outcome<Self> {
        let names = names.split(',').flat_map(|name| std::iter::repeat_n(name.trim(), repeats));
        let hosts =
            names.map(Host::named).collect::<Outcome<_>>().map_err(|cause| format!("--hosts: {cause}"))?;
        Ok(Self { hosts, ..Self::default() })
    }

    pub(super) fn read(path: &Path) -> Outcome<Self> {
        let text = std::fs::read_to_string(path).map_err(|cause| cause.to_string());
        let hostfile =
            text.and_then(|text| Self::parse(&text)).map_err(|cause| in_file(Some(path), &cause))?;
        hostfile
            .unknown
            .iter()
            .for_each(|field| super::streams::say(&in_file(Some(path), &format!("ignoring {field}."))));
        Ok(hostfile)
    }

    pub(super) fn parse(text: &str) -> Outcome<Self> {
        let whole = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| format!("it is not JSON: {cause}."))?;
        let whole = if let Value::Array(_) = whole { json!({ "hosts": whole }) } else { whole };
        let parts = whole.as_object().zip(whole["hosts"].as_array().filter(|hosts| !hosts.is_empty()));
        let (fields, entries) =
            parts.ok_or("it has no hosts: it must be a list of them, or have one under \"hosts\".")?;
        let read = |(rank, entry): (usize, &Value)| {
            let name =
                entry["ssh"].as_str().map(|name| format!(" ({})", name.escape_debug())).unwrap_or_default();
            Host::parse(entry).map_err(|cause| format!("host {rank}{name}: {cause}"))
        };
        let backend = match &whole["backend"] {
            Value::Null => None,
            name if name == "" => None,
            name => {
                Some((name.as_str().and_then(|name| Backend::from_str(name.trim(), true).ok())).ok_or_else(
                    || format!("\"backend\" is {name}, not ring, mpi, nccl, jaccl or jaccl-ring."),
                )?)
            }
        };
        let is_variable = |text: &&str| !text.is_empty() && !text.starts_with('=') && !text.contains('\0');
        let of_host = |(rank, entry)| {
            unknown(entry, &["ssh", "ips", "rdma"]).map(move |key| format!("{key:?} of host {rank}"))
        };
        let of_file = unknown(&whole, &["hosts", "backend", "envs"]).map(|key| format!("{key:?}"));
        Ok(Self {
            hosts: entries.iter().enumerate().map(read).collect::<Outcome<_>>()?,
            backend,
            envs: list(fields, "envs", "NAME=VALUE", |item| {
                item.as_str().filter(is_variable).map(str::to_owned)
            })?,
            unknown: of_file.chain(entries.iter().enumerate().flat_map(of_host)).collect(),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let host = |host: &Host| json!({ "ssh": host.ssh, "ips": host.ips, "rdma": host.rdma });
        let backend = self.backend.and_then(|backend| backend.to_possible_value());
        let (backend, hosts) = (
            backend.as_ref().map_or("", |value| value.get_name()),
            Vec::from_iter(self.hosts.iter().map(host)),
        );
        json!({ "backend": backend, "envs": self.envs, "hosts": hosts })
    }

    pub(super) fn is_local(&self) -> bool {
        self.hosts.iter().all(Host::is_local)
    }
}
