//! The quiesce hook: a program that is run before and after each snapshot, as `PROGRAM DEVICE quiesce|unquiesce`.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;

use async_trait::async_trait;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::warn;

use super::folder::Folder;
use crate::error::{Context, Result, bail};
use crate::image::Hook;
use crate::kernel::Device;

const OUTPUT_BYTES_LOGGED: u64 = 4096;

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
    fn run(&self, device: Device, verb: &str) -> Result<()> {
        let mut shell = Command::new("/bin/sh");
        match self {
            Self::Ours => shell.args(["-c", include_str!("../../scripts/quiesce-hook"), "quiesce-hook"]),
            // Through a shell, a script without a `#!` line runs too.
            Self::At(path) => shell.args(["-c", r#""$0" "$@""#]).arg(path),
        };
        // Not a pipe: a hook may leave a process behind that holds a database still until it is thawed.
        let mut errors = fs::File::from(memfd_create("hook", MFdFlags::MFD_CLOEXEC)?);
        shell.arg(device.path()).arg(verb).stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let status = shell.status().context(|| "cannot run the quiesce hook")?;
        let mut text = Vec::new();
        errors.rewind().and_then(|()| errors.take(OUTPUT_BYTES_LOGGED).read_to_end(&mut text))?;
        let text = String::from_utf8_lossy(text.trim_ascii());
        if !status.success() {
            bail!(Io, "the hook failed to {verb} ({status}): {text:?}");
        }
        if !text.is_empty() {
            warn!("the {verb} hook says: {text:?}");
        }
        Ok(())
    }

    /// For the holder: thaws what a worker that has died left frozen.
    pub(super) fn thaw_after_crash(&self, folder: &Folder, device: Device) {
        if fs::remove_file(folder.frozen_mark()).is_ok() {
            self.run(device, "unquiesce").unwrap_or_else(|error| warn!("{error}"));
        }
    }
}

/// Runs a mapping's hook in its worker.
pub(super) struct Runner {
    program: Program,
    folder: Folder,
    device: OnceCell<Device>,
    /// Held while the program runs.
    frozen: Mutex<bool>,
    retired: Cell<bool>,
}

impl Runner {
    pub fn new(program: Program, folder: Folder) -> Rc<Self> {
        Rc::new(Self { program, folder, device: OnceCell::new(), frozen: Mutex::new(false), retired: false.into() })
    }

    /// Until this is called there is no device, and so nothing to freeze.
    pub fn attach(&self, device: Device) {
        self.device.get_or_init(|| device);
    }

    /// Thaws, and freezes nothing from now on.
    pub async fn retire(&self) {
        self.retired.set(true);
        self.thaw().await;
    }

    async fn run(&self, device: Device, verb: &'static str) -> Result<()> {
        let (program, span) = (self.program.clone(), tracing::Span::current());
        let ran = tokio::task::spawn_blocking(move || span.in_scope(|| program.run(device, verb)));
        ran.await.map_err(std::io::Error::from)?
    }
}

#[async_trait(?Send)]
impl Hook for Runner {
    async fn freeze(&self) -> Result<()> {
        let mut frozen = self.frozen.lock().await;
        let Some(&device) = self.device.get() else { return Ok(()) };
        if self.retired.get() {
            bail!(Busy, "the mapping is stopping");
        }
        fs::write(self.folder.frozen_mark(), "")?;
        self.run(device, "quiesce").await.inspect_err(|_| drop(fs::remove_file(self.folder.frozen_mark())))?;
        *frozen = true;
        Ok(())
    }

    async fn thaw(&self) {
        let mut frozen = self.frozen.lock().await;
        if let (true, Some(&device)) = (*frozen, self.device.get()) {
            self.run(device, "unquiesce").await.unwrap_or_else(|error| warn!("{error}"));
            let _ = fs::remove_file(self.folder.frozen_mark());
            *frozen = false;
        }
    }
}
