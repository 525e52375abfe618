//! AES-XTS by the sector, from OpenSSL, on threads of its own.

use std::cell::RefCell;
use std::ops::Range;
use std::thread;

use bytes::{Bytes, BytesMut};
use crossbeam::channel::{Sender, unbounded};
use openssl::cipher::Cipher;
use openssl::cipher_ctx::CipherCtx;
use openssl::error::ErrorStack;
use tokio::sync::oneshot;

use super::secret::Key;
use crate::support::error::{Error, Kind, Result};

/// Up to this many bytes are converted in place, since waking another thread would take longer.
const INLINE_BYTES_MAX: usize = 16 << 10;
const THREADS_MAX: usize = 4;

#[derive(Clone, Copy)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

/// Whether a stored sector is all zeros, as a hole is. The chance that real cipher text looks so is 2^-4096.
pub fn is_unwritten(sector: &[u8]) -> bool {
    sector.chunks(64).all(|chunk| chunk.iter().fold(0, |bits, byte| bits | byte) == 0)
}

/// OpenSSL wipes a context's key when it frees it.
struct Contexts {
    encrypt: CipherCtx,
    decrypt: CipherCtx,
    sector_bytes: usize,
    first_iv: u64,
}

impl Contexts {
    fn new(key: &Key) -> Result<Self, ErrorStack> {
        let cipher = if key.bytes.0.len() == 32 { Cipher::aes_128_xts() } else { Cipher::aes_256_xts() };
        let (mut encrypt, mut decrypt) = (CipherCtx::new()?, CipherCtx::new()?);
        encrypt.encrypt_init(Some(cipher), Some(&key.bytes.0), None)?;
        decrypt.decrypt_init(Some(cipher), Some(&key.bytes.0), None)?;
        Ok(Self { encrypt, decrypt, sector_bytes: key.sector_bytes as usize, first_iv: key.first_iv })
    }

    fn convert(&mut self, direction: Direction, offset: u64, data: Bytes) -> Result<Bytes, ErrorStack> {
        // This copies the data only if its buffer is shared.
        let mut data = BytesMut::from(data);
        for (offset, sector) in (offset..).step_by(self.sector_bytes).zip(data.chunks_mut(self.sector_bytes)) {
            // plain64 counts in units of 512 bytes, whatever the size of a sector.
            let iv = u128::from(self.first_iv.wrapping_add(offset / 512)).to_le_bytes();
            let context = match direction {
                Direction::Decrypt if is_unwritten(sector) => continue,
                Direction::Decrypt => self.decrypt.decrypt_init(None, None, Some(&iv)).map(|()| &mut self.decrypt),
                Direction::Encrypt => self.encrypt.encrypt_init(None, None, Some(&iv)).map(|()| &mut self.encrypt),
            };
            context?.cipher_update_inplace(sector, self.sector_bytes)?;
        }
        Ok(data.freeze())
    }
}

#[doc(hidden)]
impl From<ErrorStack> for Error {
    fn from(errors: ErrorStack) -> Self {
        Self::new(Kind::Unsupported, format_args!("OpenSSL has failed: {errors}"))
    }
}

type CipherJob = (Direction, u64, Bytes, oneshot::Sender<Result<Bytes, ErrorStack>>);

/// Dropping it waits for its threads to end, so that their copies of the key are wiped before the process is gone.
pub struct Engine {
    /// Where the data begins in the image.
    pub data_offset: u64,
    pub sector_bytes: u64,
    inline: RefCell<Contexts>,
    jobs: Sender<CipherJob>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.jobs = unbounded().0;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Engine {
    /// The threads are started now, since there may be no memory for one when it is needed.
    pub fn start(key: &Key) -> Result<Self> {
        let ((jobs, queue), mut threads) = (unbounded::<CipherJob>(), Vec::new());
        for _ in 0..thread::available_parallelism()?.get().min(THREADS_MAX) {
            let (mut contexts, queue) = (Contexts::new(key)?, queue.clone());
            threads.push(thread::Builder::new().name("nbd-crypt".into()).spawn(move || {
                for (direction, offset, data, done) in queue {
                    let _ = done.send(contexts.convert(direction, offset, data));
                }
            })?);
        }
        let (data_offset, sector_bytes) = (key.offset, key.sector_bytes);
        Ok(Self { data_offset, sector_bytes, inline: Contexts::new(key)?.into(), jobs, threads })
    }

    /// Where a range of the data lies in the image.
    pub fn stored_at(&self, range: &Range<u64>) -> Range<u64> {
        self.data_offset + range.start..self.data_offset + range.end
    }

    /// Converts whole sectors that lie `offset` bytes into the data.
    pub async fn convert(&self, direction: Direction, offset: u64, data: Bytes) -> Result<Bytes> {
        if data.len() <= INLINE_BYTES_MAX {
            return Ok(self.inline.borrow_mut().convert(direction, offset, data)?);
        }
        let (done, converted) = oneshot::channel();
        self.jobs.send((direction, offset, data, done)).expect("the threads outlast their queue");
        Ok(converted.await.expect("every job is answered")?)
    }
}
