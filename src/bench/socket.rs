//! The path through the NBD server: a client that sends what the kernel would, from a thread of its own.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::os::unix::net::UnixStream;

use bytes::BytesMut;
use nix::errno::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf, copy_buf, sink, split};
use tokio::sync::{Notify, oneshot};

use super::workload::{Measurement, Requester, Workload};
use crate::disk::Disk;
use crate::nbd::protocol::{Query, SIMPLE_REPLY_BYTES, Session, decode_simple_reply};
use crate::nbd::server::{Budget, Socket, transmit, widen_socket};
use crate::stack::event_loop;
use crate::support::error::{Result, bail};

const INPUT_BYTES: usize = 256 << 10;

/// Both ends of a connection that needs no handshake.
pub fn pair() -> Result<(UnixStream, UnixStream)> {
    let ends = UnixStream::pair()?;
    for socket in [&ends.0, &ends.1] {
        widen_socket(socket);
        socket.set_nonblocking(true)?;
    }
    Ok(ends)
}

/// Answers the client until it leaves.
pub async fn serve(socket: UnixStream, disk: &dyn Disk) -> Result<()> {
    transmit(Socket::new(socket)?, BytesMut::new(), Session::default(), disk, &Budget::default(), pending(), &|| false)
        .await;
    Ok(())
}

/// Runs the workload against the server at the other end.
pub fn run_client(socket: UnixStream, workload: &Workload) -> Result<Measurement> {
    event_loop(async {
        let client = Client::default();
        tokio::select! {
            measured = workload.run(&client, &[]) => measured,
            failure = client.converse(socket) => failure.map(|never| match never {}),
        }
    })
}

/// A minimal NBD client, which keeps track of its requests in flight.
#[derive(Default)]
pub struct Client {
    last_cookie: Cell<u64>,
    output: RefCell<BytesMut>,
    has_output: Notify,
    /// By cookie: how much data follows the reply, and who waits for its error number.
    unanswered: RefCell<HashMap<u64, (u64, oneshot::Sender<u32>)>>,
}

impl Requester for Client {
    /// `converse` must be running.
    async fn call(&self, query: Query) -> Result<()> {
        self.last_cookie.update(|cookie| cookie + 1);
        let (cookie, (answer, answered)) = (self.last_cookie.get(), oneshot::channel());
        self.unanswered.borrow_mut().insert(cookie, (query.reply_data_bytes(), answer));
        query.encode(cookie, &mut self.output.borrow_mut());
        self.has_output.notify_one();
        match answered.await {
            Ok(0) => Ok(()),
            Ok(number) => Err(Errno::from_raw(number as i32).into()),
            Err(_) => bail!(Io, "the connection has closed"),
        }
    }
}

impl Client {
    /// Carries requests and replies until the socket fails.
    pub async fn converse(&self, socket: UnixStream) -> Result<Infallible> {
        let (input, output) = split(Socket::new(socket)?);
        tokio::select! {
            failure = self.send(output) => failure,
            failure = self.receive(BufReader::with_capacity(INPUT_BYTES, input)) => failure,
        }
    }

    async fn send(&self, mut socket: WriteHalf<Socket>) -> Result<Infallible> {
        loop {
            self.has_output.notified().await;
            let mut output = self.output.borrow_mut().split();
            socket.write_all_buf(&mut output).await?;
        }
    }

    async fn receive(&self, mut socket: BufReader<ReadHalf<Socket>>) -> Result<Infallible> {
        loop {
            let mut reply = [0; SIMPLE_REPLY_BYTES];
            socket.read_exact(&mut reply).await?;
            let (cookie, error) = decode_simple_reply(&reply);
            let Some((bytes, answer)) = self.unanswered.borrow_mut().remove(&cookie) else {
                bail!(Invalid, "the server has answered a request that was not made");
            };
            copy_buf(&mut (&mut socket).take(if error == 0 { bytes } else { 0 }), &mut sink()).await?;
            let _ = answer.send(error);
        }
    }
}
