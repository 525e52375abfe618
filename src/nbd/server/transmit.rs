//! The transmission phase: runs a connection until it ends.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use super::budget::Budget;
use super::connection::Connection;
use super::execute::execute;
use super::stop::{CloseReason, StopMode};
use crate::disk::Disk;
use crate::nbd::protocol::Session;

/// Serves requests until the client leaves or `stop` ends. What has been started on the disk always runs to its end,
/// but no further piece of a long request is begun.
///
/// Input that had to wait for memory is dropped if the connection `is_superseded` by then. Its old writes must not
/// overwrite those that the client has since sent on another connection.
pub async fn transmit(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    input: BytesMut,
    session: Session,
    disk: &dyn Disk,
    budget: &Budget,
    stop: impl Future<Output = StopMode>,
    is_superseded: &dyn Fn() -> bool,
) -> CloseReason {
    match transmit_or_abandon(socket, input, session, disk, budget, stop, is_superseded).await {
        Ok(close_reason) => close_reason,
        Err((_, requests)) => requests.map(|()| CloseReason::Broken).await,
    }
}

/// Like [`transmit`], but after [`StopMode::Abandon`] it closes the socket and returns. The caller must then wait for
/// the requests that are still running, and is told how many bytes they hold.
pub(super) async fn transmit_or_abandon<'a>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    input: BytesMut,
    session: Session,
    disk: &'a dyn Disk,
    budget: &'a Budget,
    stop: impl Future<Output = StopMode>,
    is_superseded: &'a dyn Fn() -> bool,
) -> Result<CloseReason, (u64, LocalBoxFuture<'a, ()>)> {
    let mut connection = Connection::new(socket, input, session, disk, budget, is_superseded);
    let mut stop = pin!(stop.fuse());
    let is_abandoned = poll_fn(|cx| {
        match stop.as_mut().poll(cx) {
            Poll::Ready(StopMode::Now) => connection.stop_now(),
            Poll::Ready(StopMode::BetweenRequests) => connection.stop_between_requests(),
            Poll::Ready(StopMode::Abandon) => return Poll::Ready(true),
            Poll::Pending => {}
        }
        connection.poll(cx, |request| execute(disk, request, session, budget.limits)).map(|()| false)
    })
    .await;
    if is_abandoned {
        return Err(connection.abandon());
    }
    Ok(connection.send_last_replies().await)
}
