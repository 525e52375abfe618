//! The flags of `serve`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::encryption::EncryptionArgs;
use super::export::ExportArgs;
use super::state::StateArgs;
use crate::support::spec::Spec;

#[derive(Args)]
#[command(group(ArgGroup::new("images").args(["specs", "pool"]).required(true)))]
pub struct ServeArgs {
    /// The image, or a snapshot, which is read-only. Of several, each is open only while it has clients
    #[arg(value_name = "SPEC")]
    pub specs: Vec<Spec>,
    /// Serve every image of this pool and their snapshots, read-only
    #[arg(long, value_name = "POOL[/NAMESPACE]", conflicts_with = "snap_id")]
    pub pool: Option<String>,
    /// Let clients write to the pool's images. A SPEC is writable without this
    #[arg(long, conflicts_with = "read_only")]
    pub writable: bool,
    /// Tell clients which blocks have changed since this earlier snapshot, as qemu:dirty-bitmap:SNAP
    #[arg(long, value_name = "SNAP")]
    pub since: Option<String>,
    /// Listen on this Unix socket, which only you can use. It appears when the server is ready
    #[arg(long, value_name = "PATH", conflicts_with = "listen")]
    pub socket: Option<PathBuf>,
    /// Listen on TCP, such as 127.0.0.1:10809
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Require TLS and client certificates. The folder has ca-cert.pem, server-cert.pem and server-key.pem
    #[arg(long, value_name = "DIR")]
    pub tls_certificates: Option<PathBuf>,
    /// Let in TLS clients that have no certificate
    #[arg(long, requires = "tls_certificates")]
    pub tls_any_client: bool,
    /// Allow an address other than loopback without client certificates: whoever reaches it has the image
    #[arg(long, conflicts_with = "socket")]
    pub allow_remote: bool,
    #[command(flatten)]
    pub export: ExportArgs,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub state: StateArgs,
}
