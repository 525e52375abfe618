//! The quiesce hook: a program that is run before and after each snapshot, as `PROGRAM DEVICE quiesce|unquiesce`.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::warn;

use super::container;
use super::state::MappingDir;
use crate::disk::QuiesceHook;
use crate::nbd::kernel::Device;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::{off_loop, redact, wait_until};

const OUTPUT_BYTES_LOGGED: u64 = 4096;
/// After this the hook is killed, with all that it has started.
const RUN_TIME_MAX: Duration = Duration::from_secs(120);
const THAW_ATTEMPTS: usize = 3;

/// Which program.
#[derive(Clone, Serialize, Deserialize)]
pub enum Program {
    /// `scripts/quiesce-hook`, which is built in.
    Ours,
    /// The one at this absolute path.
    At(PathBuf),
}

impl Program {
    /// The program at `path`. It need not exist until the first snapshot.
    pub fn at(path: PathBuf) -> Result<Self> {
        Ok(Self::At(std::path::absolute(path)?))
    }

    /// Runs it to its end. What it prints goes into the error, or the log.
    fn run(&self, device: Device, verb: &str, input: Stdio) -> Result<()> {
        let mut shell = Command::new("timeout");
        shell.args(["--signal=KILL", &RUN_TIME_MAX.as_secs().to_string(), "/bin/sh"]);
        // A freeze waits for the device.
        let script = |text: &str| container::shell_prelude() + text;
        match self {
            Self::Ours => shell.args(["-c", &script(include_str!("../../scripts/quiesce-hook")), "quiesce-hook"]),
            // Through a shell, a script without a `#!` line runs too.
            Self::At(path) => shell.args(["-c", &script(r#""$0" "$@""#)]).arg(path),
        };
        // Not a pipe: a hook may leave a process behind that keeps a database locked until it is thawed.
        let mut errors = fs::File::from(memfd_create("hook", MFdFlags::MFD_CLOEXEC)?);
        shell.arg(device.path()).arg(verb).stdin(input).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let status = shell.status().context(|| "cannot run the quiesce hook")?;
        let mut text = Vec::new();
        errors.rewind().and_then(|()| errors.take(OUTPUT_BYTES_LOGGED).read_to_end(&mut text))?;
        let text = redact(&String::from_utf8_lossy(text.trim_ascii()));
        if status.code().is_none() {
            bail!(TimedOut, "the hook was killed before it could {verb}: {text:?}");
        }
        if !status.success() {
            bail!(Io, "the hook failed to {verb} ({status}): {text:?}");
        }
        if !text.is_empty() {
            warn!("the {verb} hook says: {text:?}");
        }
        Ok(())
    }

    fn freeze(&self, folder: &MappingDir, device: Device) -> Result<()> {
        // The hook holds this lock as its standard input, so whoever thaws after our death can wait for its end.
        let mark = fs::File::create(folder.frozen_mark())?;
        mark.lock()?;
        let result = self.run(device, "quiesce", mark.try_clone()?.into());
        mark.unlock()?;
        match &result {
            Ok(()) => {}
            // It had no chance to undo its own work.
            Err(error) if error.kind() == Kind::TimedOut => self.thaw(folder, device),
            Err(_) => fs::remove_file(folder.frozen_mark())?,
        }
        result
    }

    /// Thaws if anything may be frozen. If that fails the mark stays, so the next caller tries again.
    pub(super) fn thaw(&self, folder: &MappingDir, device: Device) {
        let Ok(mark) = fs::File::open(folder.frozen_mark()) else { return };
        wait_until(RUN_TIME_MAX, || mark.try_lock().is_ok());
        for _ in 0..THAW_ATTEMPTS {
            match self.run(device, "unquiesce", Stdio::null()) {
                Ok(()) => return drop(fs::remove_file(folder.frozen_mark())),
                Err(error) => warn!("{error}"),
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

/// Runs a mapping's hook in its worker.
pub(super) struct HookRunner {
    program: Program,
    folder: MappingDir,
    device: OnceCell<Device>,
    /// Held while the program runs.
    running: Mutex<()>,
    is_shut_down: Cell<bool>,
}

impl HookRunner {
    pub fn new(program: Program, folder: MappingDir) -> Rc<Self> {
        Rc::new(Self { program, folder, device: OnceCell::new(), running: Mutex::new(()), is_shut_down: false.into() })
    }

    /// Until this is called there is no device, and so nothing to freeze.
    pub fn attach(&self, device: Device) {
        self.device.get_or_init(|| device);
    }

    /// Thaws, and freezes nothing from now on.
    pub async fn shut_down(&self) {
        self.is_shut_down.set(true);
        self.thaw().await;
    }

    async fn run(&self, step: fn(&Program, &MappingDir, Device) -> Result<()>) -> Result<()> {
        let Some(&device) = self.device.get() else { return Ok(()) };
        let (program, folder, span) = (self.program.clone(), self.folder.clone(), tracing::Span::current());
        off_loop(move || span.in_scope(|| step(&program, &folder, device))).await
    }
}

#[async_trait(?Send)]
impl QuiesceHook for HookRunner {
    async fn freeze(&self) -> Result<()> {
        let _running = self.running.lock().await;
        if self.is_shut_down.get() {
            bail!(Busy, "the mapping is stopping");
        }
        self.run(|program, folder, device| {
            program.thaw(folder, device);
            program.freeze(folder, device)
        })
        .await
    }

    async fn thaw(&self) {
        let _running = self.running.lock().await;
        let thawed = self.run(|program, folder, device| {
            program.thaw(folder, device);
            Ok(())
        });
        thawed.await.unwrap_or_else(|error| warn!("{error}"));
    }
}
