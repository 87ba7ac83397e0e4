//! What one rank is to run, and how that becomes a command on its host.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use unipool_comm::{LAUNCH_VARIABLES, SECRET};

use super::hostfile::Hostfile;
use super::{Options, Outcome, Python};

/// What `unipool run` and `link` set, and the ranks on other hosts need too.
const LIKE_MLX: &str = "UNIPOOL_LIKE_MLX";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Task {
    pub command: Vec<OsString>,
    /// Variables that the host's own and those of `env` override.
    pub defaults: Vec<(OsString, OsString)>,
    /// A later one overrides an earlier.
    pub env: Vec<(OsString, OsString)>,
    /// Variables that name a file, with its text.
    pub files: Vec<(String, String)>,
    pub python: Option<OsString>,
    pub cwd: Option<OsString>,
    /// Whether the folder must exist.
    pub needs_cwd: bool,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn random<const N: usize>() -> Outcome<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|cause| format!("has no random numbers: {cause}"))
}

impl Task {
    /// What all ranks have in common.
    pub(super) fn shared(options: &Options, hostfile: &Hostfile) -> Outcome<Self> {
        let mut env = vec![(SECRET.into(), hex(&random::<32>()?).into())];
        for setting in hostfile.envs.iter().map(OsStr::new).chain(options.env.iter().map(OsString::as_os_str))
        {
            let mut parts = setting.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts
                .next()
                .filter(|name| !name.is_empty())
                .ok_or_else(|| format!("{setting:?} is not NAME=VALUE."))?;
            let value = parts.next().map(OsStr::to_owned).or_else(|| std::env::var_os(name));
            env.push((name.into(), value.ok_or_else(|| format!("{name:?} has no value, given or here."))?));
        }
        let mut command = options.command.clone();
        if options.cwd.is_some() && Path::new(&command[0]).is_file() {
            command[0] = std::path::absolute(&command[0]).map_err(|cause| cause.to_string())?.into();
        }
        // Output that is still in a buffer would be lost when a rank is stopped.
        let mut defaults = vec![("PYTHONUNBUFFERED".into(), "1".into())];
        defaults.extend(std::env::var_os(LIKE_MLX).map(|choice| (LIKE_MLX.into(), choice)));
        Ok(Self {
            command,
            defaults,
            env,
            files: Vec::new(),
            python: options.python.clone().map(Into::into),
            cwd: options.cwd.clone().or_else(|| std::env::current_dir().ok()).map(Into::into),
            needs_cwd: options.cwd.is_some(),
        })
    }

    /// Sets a variable, unless the user has.
    pub(super) fn set(&mut self, name: &str, value: impl ToString) {
        self.env.insert(0, (name.into(), value.to_string().into()));
    }

    /// Moves this process to the task's folder, and makes its command. `own` is the Python that this runs in.
    pub(super) fn prepare(&self, own: Option<Python>) -> Outcome<Command> {
        if let Some(cwd) = &self.cwd
            && let Err(cause) = std::env::set_current_dir(cwd)
            && self.needs_cwd
        {
            return Err(format!("cannot enter {cwd:?}: {cause}"));
        }
        let (first, arguments) = self.command.split_first().ok_or("has no command")?;
        let python = self.python.clone().or_else(|| Some(own.as_ref()?.executable.clone().into()));
        let python = python.unwrap_or_else(|| "python3".into());
        let file = std::fs::metadata(first).ok().filter(std::fs::Metadata::is_file);
        let is_script = first.as_bytes().ends_with(b".py") || first == "-m" || first == "-c";
        let (mut command, arguments) = match file.map(|file| file.permissions().mode() & 0o111 != 0) {
            Some(true) if !is_script => (Command::new(Path::new(".").join(first)), arguments),
            None if !is_script => (Command::new(first), arguments),
            _ => (Command::new(&python), &self.command[..]),
        };
        command.args(arguments);
        LAUNCH_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(self.defaults.iter().filter(|(name, _)| std::env::var_os(name).is_none()).cloned());
        command.envs(self.env.iter().cloned());

        let is_python =
            Path::new(first).file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"));
        if let Some(alias) =
            own.map(|own| own.alias).or_else(|| self.find_alias(if is_python { first } else { &python }))
        {
            let given = self.env.iter().rfind(|(name, _)| name == "PYTHONPATH").map(|(_, path)| path.clone());
            let mut path = alias.into_os_string();
            if let Some(rest) =
                given.or_else(|| std::env::var_os("PYTHONPATH")).filter(|rest| !rest.is_empty())
            {
                path.extend([OsStr::new(":"), &rest]);
            }
            command.env("PYTHONPATH", path);
        }
        Ok(command)
    }

    /// The folder that makes `import mlx` resolve to unipool, if `python` has that.
    fn find_alias(&self, python: &OsStr) -> Option<PathBuf> {
        const WHERE: &str =
            "import importlib.util as u; print(u.find_spec('unipool').submodule_search_locations[0])";
        let mut ask = Command::new(python);
        let answer =
            ask.args(["-c", WHERE]).envs(self.env.iter().cloned()).stdin(Stdio::null()).output().ok()?;
        let package = OsStr::from_bytes(answer.stdout.strip_suffix(b"\n")?);
        Some(Path::new(package).join("_alias")).filter(|alias| alias.is_dir())
    }
}
