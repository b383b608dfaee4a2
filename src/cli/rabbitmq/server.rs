//! `rabbitmq-server`: `leveret serve`, with RabbitMQ's files.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::cli::config::rabbitmq::Installation;
use crate::cli::config::{Config, Layers};
use crate::cli::serve;
use crate::runtime::control_socket::{self, Phase};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) fn run(arguments: &[OsString]) -> Result<ExitCode> {
    // Scripts give RabbitMQ words that it passes over, such as `start`.
    let is_known =
        |word: &&OsString| ["-detached", "--detached", "start"].iter().any(|it| word == it);
    if let Some(unknown) = arguments.iter().find(|it| !is_known(it)) {
        bail!(
            "rabbitmq-server takes only -detached, and not {unknown:?}; `leveret serve` has flags"
        );
    }
    let layers = Layers::of_rabbitmq_command()?.gather_rabbitmq()?;
    let config = layers.parse()?;
    let installation = Installation::new(config.rabbitmq_dir.clone())?;
    if arguments.iter().any(|it| it != "start") {
        return detach(&config, installation.variable("LOG_BASE"));
    }
    let pid_file = installation.variable("PID_FILE").map(PathBuf::from);
    // A broker that is running keeps its file, as this one is about to be refused.
    let is_second = control_socket::phase(&config.data_dir()?) != Phase::Absent;
    let pid_file = pid_file.filter(|_| !is_second);
    if let Some(file) = &pid_file {
        let write = || {
            fs::create_dir_all(file.parent().unwrap_or(Path::new("")))?;
            fs::write(file, std::process::id().to_string())
        };
        write().with_context(|| format!("cannot write {}", file.display()))?;
    }
    let outcome = serve::run(layers);
    // A file that stays names a process that has ended, as after a crash.
    _ = pid_file.map(fs::remove_file);
    outcome
}

/// Starts the broker in a session of its own, and returns once it serves clients.
fn detach(config: &Config, log_folder: Option<String>) -> Result<ExitCode> {
    let data_dir = config.data_dir()?;
    if control_socket::phase(&data_dir) != Phase::Absent {
        bail!("a broker is running on {} already", data_dir.display());
    }
    let folder = log_folder.map_or(data_dir.clone(), Into::into);
    let log = folder.join(format!("{}.log", config.full_node_name()));
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        File::options().append(true).create(true).mode(0o600).open(&log)
    };
    let stderr = open().with_context(|| format!("cannot write {}", log.display()))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("rabbitmq-server").stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut child = command.spawn()?;
    while control_socket::phase(&data_dir) != Phase::Serving {
        if child.try_wait()?.is_some() {
            bail!("the broker did not start; {} says why", log.display());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(ExitCode::SUCCESS)
}
