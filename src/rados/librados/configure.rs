//! Reads Ceph's configuration into a handle, from files and the environment or from a copy of those.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::ptr;

use ceph::rados::*;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::c_string;
use super::client::Librados;
use super::keys::{check_keyring_form, has_byte_order_mark};
use crate::rados::Options;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::{KEY_FILE_BYTES_MAX, MIB};
use crate::support::system::read_input;

impl Librados {
    /// Reads the configuration as Ceph's tools do: the file, then the environment, then the command line.
    pub fn configure(options: &Options) -> Result<Box<Self>> {
        let options = options.with_environment();
        let this = Self::create(&options)?;
        if let Some(captured) = &options.captured {
            this.parse_text(&captured.conf).or_else(|_| unparsable(&options.conf.clone().unwrap_or_default()))?;
            this.parse_flags(&captured.arguments)
        } else {
            this.read_conf(options.named_file())?;
            // SAFETY: the handle is live, and null stands for `CEPH_ARGS`.
            this.check(unsafe { rados_conf_parse_env(this.handle, ptr::null()) })
        }
        .context(|| "cannot parse CEPH_ARGS")?;
        if options.no_mon_config {
            // It is no option, so only the parser of arguments can set it.
            this.parse_flags(&["--no-mon-config".into()])?;
        }
        // librados reads a keyring as soon as it is named.
        let mut keyrings = options.settings.iter().filter(|(option, _)| option == "keyring");
        if let Some((_, path)) = keyrings.find(|(_, path)| has_byte_order_mark(path.as_ref())) {
            check_keyring_form(path, &read_input(path.as_ref(), MIB)?)?;
        }
        options.settings.iter().try_for_each(|(option, value)| this.set(option, value))?;
        Ok(this)
    }

    /// Options that name none of the caller's files, but have its configuration and its user's key in them.
    pub fn capture(options: &Options) -> Result<Options> {
        let mut options = options.with_captured_config()?;
        let this = Self::configure(&options)?;
        let key = match (this.setting(c"key")?, this.setting(c"keyfile")?) {
            (key, _) if !key.is_empty() => key,
            (_, file) if file.is_empty() => key_in_keyrings(&options, &this.setting(c"keyring")?)?,
            (_, file) => read_input(file.as_ref(), KEY_FILE_BYTES_MAX).context(|| format!("cannot read {file}"))?,
        };
        let login = [("key", key.trim()), ("keyfile", ""), ("keyring", "")];
        options.settings.extend(login.map(|(option, value)| (option.into(), value.into())));
        Ok(options)
    }

    fn read_conf(&self, file: Option<PathBuf>) -> Result<()> {
        // librados would wait for a pipe's writer, and then ignore what it wrote.
        if let Some(pipe) = file.as_ref().filter(|file| fs::metadata(file).is_ok_and(|it| it.file_type().is_fifo())) {
            bail!(Invalid, "Ceph cannot read its configuration from the pipe {}; save it to a file", pipe.display());
        }
        match (self.parse_file(file.as_deref()), file) {
            (Err(error), None) if error.kind() == Kind::NotFound => Ok(()),
            (Err(_), Some(file)) => {
                fs::read(&file).context(|| format!("cannot read {}", file.display())).and(unparsable(&file))
            }
            (Err(error), None) if error.kind() == Kind::Denied => {
                bail!(Denied, "you may not read the default ceph.conf; use sudo, or give -c FILE")
            }
            (read, _) => read.context(|| "cannot read the default ceph.conf"),
        }
    }

    /// `None` stands for the default files.
    fn parse_file(&self, file: Option<&Path>) -> Result<()> {
        if file.is_some_and(has_byte_order_mark) {
            bail!(Invalid, "it has a byte order mark");
        }
        let path = file.map(|file| c_string(file.as_os_str().as_bytes())).transpose()?;
        // SAFETY: the handle is live, and the path is null or outlives the call.
        self.check(unsafe { rados_conf_read_file(self.handle, path.as_deref().map_or(ptr::null(), CStr::as_ptr)) })
    }

    fn parse_text(&self, text: &str) -> Result<()> {
        let mut file = File::from(memfd_create("ceph.conf", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(text.as_bytes())?;
        self.parse_file(Some(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()))
    }

    fn parse_flags(&self, flags: &[String]) -> Result<()> {
        let words = ["nbd"].into_iter().chain(flags.iter().map(String::as_str));
        let words = words.map(c_string).collect::<Result<Vec<CString>>>()?;
        let mut pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: the handle is live, and there are so many strings, which outlive the call.
        self.check(unsafe { rados_conf_parse_argv(self.handle, pointers.len() as i32, pointers.as_mut_ptr()) })
    }
}

fn unparsable(file: &Path) -> Result<()> {
    bail!(
        Invalid,
        "Ceph cannot parse {0}; it must have no byte order mark, its last line must end in a newline, and \
         `ceph-conf -c {0} -L` shows other faults",
        file.display()
    )
}

/// The user's key in the first of these files that exists, or else nothing.
fn key_in_keyrings(options: &Options, paths: &str) -> Result<String> {
    for path in paths.split([',', ';', ' ']).filter(|path| !path.is_empty()) {
        let text = read_input(path.as_ref(), MIB).unless(Kind::NotFound);
        let Some(text) = text.context(|| format!("cannot read the keyring {path}"))? else { continue };
        // A keyring has the syntax of a configuration file, in which `key` is an option of the user's section.
        let parser = Librados::create(options)?;
        if parser.parse_text(&text).is_err() {
            check_keyring_form(path, &text)?;
            bail!(Invalid, "Ceph cannot parse the keyring {path}; check its sections");
        }
        return parser.setting(c"key");
    }
    Ok(String::new())
}
