//! The commands of Kubernetes' volume flow: `provision`, `mount` and `umount`.

use std::path::PathBuf;

use super::device::DRAIN_TIME;
use crate::cli::args::state::StateArgs;
use crate::cli::args::store::StoreArgs;
use crate::cli::args::volume::{MountArgs, ProvisionArgs};
use crate::cli::host::host;
use crate::cli::output::{note, print};
use crate::stack::{Config, event_loop};
use crate::support::error::{Result, bail};
use crate::support::log;
use crate::support::spec::Spec;
use crate::volume::{self, Attach, Flavor, Manifests, Node, Volume};

pub fn provision(store: StoreArgs, args: ProvisionArgs) -> Result<()> {
    let manifests = Manifests::read(&[args.filename, args.more].concat())?;
    let flavor =
        if args.csi { Flavor::Csi { driver: args.csi_driver, cluster_id: args.cluster_id } } else { Flavor::InTree };
    print(&event_loop(volume::provision(&manifests, &store.resolve()?, &flavor, &note))?)
}

pub fn mount(store: StoreArgs, mut args: MountArgs) -> Result<()> {
    let (host, store) = (host(&args.state, store.without_key()?)?, store.resolve()?);
    let dir = args.operands.pop().unwrap_or_default();
    let mut volume = match &args.operands[..] {
        more if !args.filename.is_empty() => {
            Volume::described_by(&Manifests::read(&[&args.filename, more].concat())?, args.volume.as_deref(), store)?
        }
        [spec] => {
            let spec = spec.to_string_lossy().parse::<Spec>()?.in_pool(|| store.default_pool())?;
            Volume::new(store, spec, args.read_only)
        }
        _ => bail!(Invalid, "expected SPEC and DIR, or -f FILE... and DIR"),
    };
    volume.read_only |= args.read_only;
    volume.fs_type = args.fs_type.or(volume.fs_type);
    volume.options.extend(args.options);
    let config = args.cache.config(volume.store.clone(), volume.spec.clone(), volume.is_read_only());
    let config = Config { commit: args.commit.resolve()?, ..config };
    let (encryption, log) = (args.encryption.resolve()?, args.cache.log(log::Destination::System)?.usable(note));
    let how = Attach { driver: args.driver, config, encryption, log };
    let device =
        volume::mount(&Node { host, note: &note, drain_time: DRAIN_TIME }, &volume, &dir, args.fs_group, &how)?;
    print(&format!("{}\n", device.display()))
}

pub fn umount(store: StoreArgs, state: StateArgs, dir: PathBuf) -> Result<()> {
    volume::umount(&Node { host: host(&state, store.without_key()?)?, note: &note, drain_time: DRAIN_TIME }, &dir)
}
