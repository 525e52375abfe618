//! The limits that users can meet. `docs/usage.md` and `docs/server.md` list them.

use std::time::Duration;

/// One kibibyte.
pub const KIB: u64 = 1 << 10;
/// One mebibyte.
pub const MIB: u64 = 1 << 20;

/// The largest READ or WRITE: the most that the kernel sends, and the protocol's default.
pub const PAYLOAD_BYTES_MAX: u32 = 32 * MIB as u32;
/// A request that is too large to hold beside a small cache is split at multiples of this, so no database page is
/// split.
pub const PIECE_BYTES_MIN: u64 = MIB;
/// The longest piece.
pub const PIECE_BYTES_MAX: u64 = 4 * MIB;
/// The largest handshake option: room for a few of the protocol's 4 KiB strings.
pub const OPTION_BYTES_MAX: u32 = 64 * KIB as u32;
/// Options in one handshake. Real clients send fewer than ten.
pub const OPTIONS_MAX: usize = 64;
/// So many more for each further export that the client has been told of, since it may ask about them all.
pub const OPTIONS_PER_LISTED_EXPORT: usize = 8;
/// How long a client may take over the handshake. The time that we take to open images does not count.
pub const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// The runs of one context in a reply to BLOCK_STATUS. The client asks again for the rest.
pub const STATUS_RUNS_MAX: usize = 8192;
/// How long a server that was started by its socket stays without a client.
pub const ACTIVATED_IDLE_TIME: Duration = Duration::from_secs(10);
/// Clients of one `serve`.
pub const CONNECTIONS_MAX: usize = 64;
/// Images that it has open, with those whose clients have left and whose writes are yet to be stored.
pub const OPEN_IMAGES_MAX: usize = 128;
/// Unanswered requests of one connection: twice the kernel's queue depth.
pub const CONNECTION_REQUESTS_MAX: usize = 256;
/// Connections are not read while this much payload, in either direction, is held for them together.
pub const SERVER_BYTES_MAX: u64 = 12 * MIB;
/// How many times a payload or an object may exist on its way to or from the store.
pub const PAYLOAD_COPIES: u64 = 3;
/// What a connection may hold without taking from the pool that all share. A small cache lowers both.
pub const PRIVATE_BYTES_MAX: u64 = 256 * KIB;
/// A client that holds part of the pool is dropped if it transfers nothing for this long while another waits as long.
pub const STALL_TIME_MAX: Duration = Duration::from_secs(10);

/// The smallest `--cache-size`.
pub const CACHE_BYTES_MIN: u64 = MIB;
/// Little memory can be reclaimed from a smaller cache, so large requests get less memory beside it.
pub const SMALL_CACHE_BELOW: u64 = 64 * MIB;
/// The largest `--cache-size`.
pub const CACHE_BYTES_MAX: u64 = 64 << 30;

/// The default `--commit-log-size`. A commit of 4 KiB takes 8 KiB of it, and one of 512 bytes takes 4 KiB.
pub const COMMIT_LOG_BYTES: u64 = 32 * MIB;
/// The smallest.
pub const COMMIT_LOG_BYTES_MIN: u64 = MIB;
/// The largest. A replay reads all of it into memory.
pub const COMMIT_LOG_BYTES_MAX: u64 = 256 * MIB;
/// No flush is answered from the local log while that has an older commit which the journal lacks.
pub const COMMIT_LAG_MAX: Duration = Duration::from_secs(5);

/// The largest image: the kernel and NBD clients count bytes in a signed 64-bit number.
pub const IMAGE_BYTES_MAX: u64 = i64::MAX as u64;
/// The most objects that Ceph's object map can describe.
pub const MAPPED_OBJECTS_MAX: u64 = 256_000_000;

/// The largest passphrase file.
pub const PASSPHRASE_BYTES_MAX: usize = 64 << 10;

/// The largest file that holds a Ceph key.
pub const KEY_FILE_BYTES_MAX: u64 = 4 * KIB;
/// The longest cookie of a device.
pub const COOKIE_BYTES_MAX: usize = 1024;

/// How deep `--fs-group` goes into folders. Each level holds two descriptors.
pub const FOLDER_DEPTH_MAX: usize = 400;
/// The memory for what the replay of a journal changes on a read-only device. It is taken as it is used.
pub const REPLAY_BYTES_MAX: u64 = 1024 * MIB;
/// The largest file of Kubernetes manifests.
pub const MANIFEST_BYTES_MAX: u64 = 4 * MIB;

/// How long the OSD keeps the watch of a silent client. We ask for this, since clusters change the default.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// A supervisor gives up after this many workers have crashed in a row.
pub const WORKER_DEATHS_MAX: u32 = 10;
/// That count starts again once a worker has served for this long.
pub const WORKER_PROVEN_AFTER: Duration = Duration::from_secs(60);

/// Requests that `bench` keeps in flight.
pub const BENCH_DEPTH_MAX: u16 = CONNECTION_REQUESTS_MAX as u16;
/// The bytes that `bench` keeps in flight.
pub const BENCH_BYTES_MAX: u64 = 256 * MIB;

/// The largest `ceph.conf` that a caller may give to the daemon. It is kept in one key of the kernel, which takes 32
/// KiB.
pub const DAEMON_CONF_BYTES_MAX: u64 = 24 * KIB;
/// Neither the daemon nor a server of many exports gives a cache less, even if that exceeds its budget.
pub const CACHE_SHARE_BYTES_MIN: u64 = 2 * MIB;
/// The largest `--memory-budget`.
pub const MEMORY_BUDGET_BYTES_MAX: u64 = 64 << 40;
/// Clients of the daemon's HTTP server. Others wait.
pub const HTTP_CONNECTIONS_MAX: usize = 16;
/// The longest head of an HTTP request.
pub const HTTP_HEAD_BYTES_MAX: usize = 8 << 10;
/// How long an HTTP client may take to send its request, and again to take the answer.
pub const HTTP_TIME_MAX: Duration = Duration::from_secs(10);
