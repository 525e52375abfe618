//! Starts the jobs that peers ask for, each as a task of its own, and reports on them.
//!
//! The lock stays ours until a job has been reported, since a peer that sees it change hands asks for the job again.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use nix::errno::Errno;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::ImageCoordinator;
use super::events::{CoordinatorEvent, Waiter};
use crate::disk::{Event, EventSender};
use crate::rbd::format::{Answer, Header, Job, Message, RequestId};
use crate::rbd::jobs::{DeviceResized, Hold, JobContext, JobHost, JobQueues};
use crate::support::error::{Error, Kind, Result};

/// A peer that hears nothing of its job for 30 s asks for it again.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// How long the answer to a job is kept for a peer that has missed it, as by librbd.
const ANSWER_TIME: Duration = Duration::from_secs(600);
const RESTART: Answer = Answer::No(Errno::ERESTART);

/// What a job's task tells the coordinator. Each `Drain` is followed by a `Resume`, and each `Freeze` by a `Thaw`.
pub enum JobEvent {
    Drain(Waiter),
    Resume,
    Freeze(Waiter),
    Thaw,
    Refresh(oneshot::Sender<Result<DeviceResized>>),
    Reported(RequestId, Answer),
}

#[derive(Default)]
pub struct PeerJobs {
    waiting: Vec<(RequestId, Job)>,
    running: BTreeMap<RequestId, Rc<JobContext>>,
    answers: BTreeMap<RequestId, (Answer, Instant)>,
    queues: Rc<JobQueues>,
    is_stopped: bool,
    /// How many jobs keep writes paused, and those among them that wait for the drain.
    pauses: usize,
    drains: Vec<Waiter>,
    refreshes: Vec<oneshot::Sender<Result<DeviceResized>>>,
}

impl PeerJobs {
    pub fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn stop_writes(&self) -> bool {
        self.pauses > 0
    }

    /// Cancels those that run, and starts no more.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.cancel();
    }

    fn cancel(&self) {
        self.running.values().for_each(|job| job.is_cancelled.set(true));
    }
}

impl ImageCoordinator {
    /// A peer repeats its request until it hears of the job.
    pub(super) fn note_request(&mut self, request: RequestId, job: Job) {
        let jobs = &mut self.jobs;
        jobs.answers.retain(|_, (_, until)| *until > Instant::now());
        if let Some((answer, _)) = jobs.answers.get(&request) {
            drop(self.session.header.notify(Message::Complete(request, *answer)));
        } else if !jobs.running.contains_key(&request) && jobs.waiting.iter().all(|(other, _)| *other != request) {
            jobs.waiting.push((request, job));
        }
    }

    pub(super) fn note_job(&mut self, event: JobEvent) {
        let jobs = &mut self.jobs;
        match event {
            JobEvent::Drain(waiter) => {
                jobs.pauses += 1;
                jobs.drains.push(waiter);
            }
            JobEvent::Resume => jobs.pauses -= 1,
            JobEvent::Freeze(waiter) => self.quiesce.begin_own(waiter),
            JobEvent::Thaw => self.quiesce.end_own(),
            JobEvent::Refresh(waiter) => {
                self.header.must_read = true;
                jobs.refreshes.push(waiter);
            }
            JobEvent::Reported(request, answer) => {
                jobs.running.remove(&request);
                // After these the peer asks again, under the same id.
                if ![RESTART, Answer::No(Errno::ETIMEDOUT)].contains(&answer) {
                    jobs.answers.insert(request, (answer, Instant::now() + ANSWER_TIME));
                }
            }
        }
    }

    /// Does what the running jobs are waiting for. The header has just been read.
    pub(super) async fn serve_jobs(&mut self) -> Result<()> {
        for waiter in self.jobs.refreshes.drain(..) {
            let _ = waiter.send(Ok(self.header.device_resized.clone()));
        }
        if !self.jobs.drains.is_empty() {
            self.cache.send(Event::Drain).await?;
            self.jobs.drains.drain(..).for_each(|waiter| drop(waiter.send(Ok(()))));
        }
        Ok(())
    }

    /// Starts the waiting jobs, unless they would keep the lock from a peer for ever.
    pub(super) fn start_jobs(&mut self) {
        let demand = self.demand();
        if !self.session.is_owner.get() || !demand.may_own {
            self.refuse_jobs(RESTART);
        } else if self.jobs.is_stopped {
            // Their clients ask again when the lock changes hands.
        } else if self.lock.is_owned() && !(self.jobs.are_running() && self.lock.waits_to_release(demand)) {
            for (request, job) in std::mem::take(&mut self.jobs.waiting) {
                let host = CoordinatorHost { sender: self.sender.clone(), cache: self.cache.clone() };
                let (session, image, queues) = (self.session.clone(), self.image.clone(), self.jobs.queues.clone());
                let context = Rc::new(JobContext::new(session, image, Some(Box::new(host)), queues));
                self.jobs.running.insert(request, context.clone());
                spawn_local(run(context, self.session.header.clone(), self.sender.clone(), request, job));
            }
        }
        if self.lock.waits_to_release(demand) {
            self.jobs.cancel();
        }
    }

    fn refuse_jobs(&mut self, answer: Answer) {
        for (request, _) in self.jobs.waiting.drain(..) {
            drop(self.session.header.notify(Message::Complete(request, answer)));
        }
    }

    /// A run of the coordinator has failed.
    pub(super) fn fail_jobs(&mut self, error: &Error) {
        self.jobs.drains.drain(..).for_each(|waiter| drop(waiter.send(Err(error.clone()))));
        if error.kind() == Kind::Fenced {
            self.jobs.refreshes.clear();
            self.jobs.waiting.clear();
        } else if self.lock.is_held_unused() {
            // The peer then asks for the lock. It may be about to disable the journal that we cannot open.
            self.refuse_jobs(Answer::No(Errno::EOPNOTSUPP));
        }
    }
}

async fn run(
    context: Rc<JobContext>,
    header: Header,
    sender: UnboundedSender<CoordinatorEvent>,
    request: RequestId,
    job: Job,
) {
    let client = request.0.instance;
    info!("running `{job}` for client.{client}");
    let work = async {
        let result = context.run(&job).await;
        // Callers grow a file system as soon as they hear of a resize. A worker that is stopping resizes no device.
        if let Some(resized) = context.device_resized.take().filter(|_| matches!(job, Job::Resize { .. })) {
            while !context.is_cancelled.get() && timeout(PROGRESS_EVERY, resized.clone()).await.is_err() {}
        }
        result
    };
    let report_progress = async {
        loop {
            sleep(PROGRESS_EVERY).await;
            let (done, total) = context.progress.get();
            let _ = header.notify(Message::Progress(request, done.min(total), total.max(1))).await;
        }
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        never = report_progress => never,
    };
    let answer = Answer::from(&result);
    match result {
        Ok(()) => info!("`{job}` is done"),
        Err(_) if answer == RESTART => info!("`{job}` is left to the lock's next owner"),
        Err(error) if answer == Answer::No(Errno::EOPNOTSUPP) => info!("`{job}` is left to client.{client}: {error}"),
        Err(error) => warn!("`{job}` of client.{client} has failed: {error}"),
    }
    // A client that has been fenced speaks for the image no more.
    if !context.is_fenced() {
        for message in [Message::HeaderUpdate, Message::Complete(request, answer)] {
            if let Err(error) = header.notify(message).await {
                warn!("{error}");
            }
        }
    }
    let _ = sender.send(CoordinatorEvent::Job(JobEvent::Reported(request, answer)));
}

struct CoordinatorHost {
    sender: UnboundedSender<CoordinatorEvent>,
    cache: EventSender,
}

/// Sends its event when it is dropped.
struct SendOnDrop(UnboundedSender<CoordinatorEvent>, Option<JobEvent>);

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|event| drop(self.0.send(CoordinatorEvent::Job(event))));
    }
}

impl CoordinatorHost {
    async fn ask<T>(&self, event: impl FnOnce(oneshot::Sender<Result<T>>) -> JobEvent) -> Result<T> {
        let (waiter, answered) = oneshot::channel();
        let _ = self.sender.send(CoordinatorEvent::Job(event(waiter)));
        answered.await.unwrap_or_else(|_| Err(Error::new(Kind::Fenced, "the image is no longer ours")))
    }

    async fn hold(&self, begin: fn(Waiter) -> JobEvent, end: JobEvent) -> Result<Hold> {
        let hold = Box::new(SendOnDrop(self.sender.clone(), Some(end)));
        self.ask(begin).await.map(|()| hold as Hold)
    }
}

#[async_trait(?Send)]
impl JobHost for CoordinatorHost {
    async fn freeze(&self) -> Result<Hold> {
        self.hold(JobEvent::Freeze, JobEvent::Thaw).await
    }

    async fn write_back(&self) -> Result<()> {
        self.cache.send(Event::WriteBack).await
    }

    async fn drain(&self) -> Result<Hold> {
        self.hold(JobEvent::Drain, JobEvent::Resume).await
    }

    async fn invalidate(&self) {
        let _ = self.cache.send(Event::Invalidate).await;
    }

    async fn refresh(&self) -> Result<DeviceResized> {
        self.ask(JobEvent::Refresh).await
    }
}
