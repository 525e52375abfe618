//! Somebody who runs `rbd` commands on an image with a lock. Each asks the lock's owner for a job as librbd does, and
//! some are killed while they wait.

use std::time::Duration;

use futures_util::future::join_all;
use nix::errno::Errno;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::image::{SECTORS_MIN, header_of};
use super::migration::running_migration;
use super::peers::{dismiss, open_as_librbd};
use super::world::World;
use super::{SECTOR, SECTORS};
use crate::commit_log::CommitMode;
use crate::rbd::format::{Answer, Features, HEAD, Header, Job, Message, RequestId, SnapshotFlags, SnapshotName};
use crate::support::error::Result;

/// librbd asks again once it has heard nothing of its job for this long.
const SILENCE_MAX: Duration = Duration::from_secs(30);
const REQUESTS_MAX: u64 = 12;
const MAPS: Features = Features(Features::OBJECT_MAP.0 | Features::FAST_DIFF.0);

/// A job, and the name under which it is counted.
type CountedJob = (Job, &'static str);

pub struct AskedJob {
    job: Job,
    /// The history's time then, and the worker that was serving.
    began: u64,
    worker: Option<u64>,
    /// At some moment since, the header was as the job leaves it.
    has_been_done: bool,
}

impl World {
    /// The header may have changed.
    pub fn note_done_jobs(&self) {
        let osd = self.osd.borrow();
        let (header, head) = (header_of(&osd), &header_of(&osd).versions[&HEAD]);
        for asked in self.asked.borrow_mut().iter_mut().filter(|asked| !asked.has_been_done) {
            asked.has_been_done = match &asked.job {
                Job::Resize { size, .. } => head.size == *size,
                Job::Flatten => head.overlap.is_none(),
                Job::RebuildMap => head.flags == 0,
                Job::CreateSnapshot(name, _) => header.snapshot_named(&name.name).is_some(),
                Job::RemoveSnapshot(name) => header.snapshot_named(&name.name).is_none(),
                Job::SetFeatures { features, enable } => Features(header.features).has(*features) == *enable,
                Job::SetMetadata(key, value) => header.metadata.get(key) == value.as_ref(),
                _ => true,
            };
        }
    }

    /// When a snapshot was asked for, and which worker was serving then.
    pub fn request_for_snapshot(&self, name: &[u8]) -> (u64, Option<u64>) {
        let asked = self.asked.borrow();
        let found = asked.iter().find(|asked| matches!(&asked.job, Job::CreateSnapshot(it, _) if it.name == name));
        found.map(|asked| (asked.began, asked.worker)).expect("nobody has asked for the snapshot")
    }
}

pub async fn run(world: &World) {
    let count = if world.image().has_lock() { world.choose(&[0, 1, 1, 2]) } else { 0 };
    join_all((0..count).map(|_| run_commands(world))).await;
}

async fn run_commands(world: &World) {
    for _ in 0..world.pick(4..16) {
        sleep(world.pause(&[0, 100, 1000])).await;
        if !wait_for_owner(world).await {
            return;
        }
        run_mortal(world, async |header| choose_job(world, header).await).await;
    }
}

/// Gives false if nobody is going to take requests any more.
pub async fn wait_for_owner(world: &World) -> bool {
    while world.worker.get().is_none() && !world.calm.get() {
        sleep(world.pause(&[500])).await;
    }
    world.worker.get().is_some() && world.image().has_lock()
}

/// Runs one command, which may be killed. Gives whether it has been told of its job's success.
pub async fn run_mortal(world: &World, choose: impl AsyncFnOnce(&Header) -> Result<CountedJob>) -> bool {
    let client = world.next_id();
    let life = if world.one_in(8) { world.pause(&[200, 1000]) } else { Duration::MAX };
    let ended = LocalSet::new().run_until(timeout(life, run_command(world, client, choose))).await;
    if ended.is_err() {
        world.count("abandoned jobs");
    }
    // A watch that is left behind holds up every notification.
    if ended.is_err() && world.one_in(2) {
        world.kill(client)
    } else {
        dismiss(world, client)
    }
    matches!(ended, Ok(Ok(true)))
}

async fn choose_job(world: &World, header: &Header) -> Result<CountedJob> {
    let (snapshots, image) = (header.snapshots().await?, world.image());
    let set_features = |features: Features| {
        (Job::SetFeatures { features, enable: !image.features.has(features) }, "feature changes by the owner")
    };
    Ok(match world.pick(0..20) {
        0..3 if !snapshots.is_empty() => {
            let snapshot = &snapshots[world.pick(0..snapshots.len() as u64) as usize];
            (Job::RemoveSnapshot(snapshot.name.clone()), "snapshot removals by the owner")
        }
        7..10 if image.overlap > 0 => (Job::Flatten, "flattens by the owner"),
        3..7 => {
            let sectors = world.pick(SECTORS_MIN..SECTORS + 1);
            let may_shrink = sectors < image.sectors;
            let kind = if may_shrink { "shrinks by the owner" } else { "growths by the owner" };
            (Job::Resize { size: sectors * SECTOR, may_shrink }, kind)
        }
        7..11 => (Job::Sparsify(4096), "sparsifications by the owner"),
        11..14 if image.has_map() => (Job::RebuildMap, "map rebuilds by the owner"),
        11..14 => set_features(MAPS),
        14 | 15 => match world.choose(&[Features::DEEP_FLATTEN, Features::JOURNALING]) {
            features if image.features.has(features) => set_features(features),
            _ if !image.has_map() && !image.has_journal() => set_features(Features::EXCLUSIVE_LOCK),
            _ => set_features(MAPS),
        },
        16 => {
            let value = (!world.one_in(3)).then(|| world.next_id().to_string().into());
            (Job::SetMetadata(world.choose(&["a", "b"]).into(), value), "metadata changes by the owner")
        }
        _ => {
            let name = SnapshotName::of_user(format!("asked-{}", world.next_id()).into());
            // Half of them have no client quiesce.
            (Job::CreateSnapshot(name, SnapshotFlags(world.choose(&[0, 2]))), "snapshots by the owner")
        }
    })
}

async fn run_command(
    world: &World,
    client: u64,
    choose: impl AsyncFnOnce(&Header) -> Result<CountedJob>,
) -> Result<bool> {
    let (header, me, mut messages) = open_as_librbd(client).await?;
    let (job, kind) = choose(&header).await?;
    let (index, began) = (world.asked.borrow().len(), world.history.borrow_mut().tick());
    world.asked.borrow_mut().push(AskedJob {
        job: job.clone(),
        began,
        worker: world.worker.get(),
        has_been_done: false,
    });
    world.note_done_jobs();
    let mut shrink = None;
    if let Job::Resize { size, may_shrink: true } = job {
        let mut history = world.history.borrow_mut();
        history.has_shrunk_over_parent |= world.image().overlap > 0 || running_migration(&world.osd.borrow()).is_some();
        shrink = Some(history.begin_shrink(size / SECTOR));
    }

    let Some(answer) = ask(world, &header, RequestId(me, 1), &job, &mut messages).await else { return Ok(false) };
    shrink.inspect(|shrink| world.history.borrow_mut().end(*shrink, answer == Answer::Yes, true));
    let has_been_done = world.asked.borrow()[index].has_been_done;
    let is_right = match (answer, &job) {
        (Answer::Yes, _)
        | (Answer::No(Errno::EEXIST), Job::CreateSnapshot(..))
        | (Answer::No(Errno::ENOENT), Job::RemoveSnapshot(_))
        | (Answer::No(Errno::EINVAL), Job::Flatten) => has_been_done,
        // Another command may have come first.
        (Answer::No(Errno::EINVAL), Job::RebuildMap | Job::Resize { may_shrink: false, .. }) => true,
        (Answer::No(Errno::EINVAL), Job::SetFeatures { features, .. }) => *features == Features::EXCLUSIVE_LOCK,
        // Its owner may be one that is refusing the image.
        (Answer::No(Errno::EOPNOTSUPP), _) if world.commits.mode.get() == CommitMode::Local => true,
        (Answer::No(Errno::EIO | Errno::EOPNOTSUPP), _) => world.injects_failures(),
        _ => false,
    };
    assert!(is_right, "`{job}` is answered with {answer:?}, and its being done is {has_been_done}");
    world.count(if answer == Answer::Yes { kind } else { "failed jobs" });
    if answer == Answer::Yes && running_migration(&world.osd.borrow()).is_some() {
        match job {
            Job::CreateSnapshot(..) => world.count("snapshots during a migration"),
            Job::RemoveSnapshot(_) => world.count("snapshot removals during a migration"),
            Job::Resize { .. } => world.count("resizes during a migration"),
            _ => {}
        }
    }
    world.check_snapshots();
    Ok(answer == Answer::Yes)
}

/// `None` if no owner has seen the job through. librbd would then take the lock.
async fn ask(
    world: &World,
    header: &Header,
    request: RequestId,
    job: &Job,
    messages: &mut UnboundedReceiver<Message>,
) -> Option<Answer> {
    let mut was_accepted = false;
    for attempt in 0..REQUESTS_MAX {
        sleep(Duration::from_millis(200 * attempt)).await;
        while let Ok(message) = messages.try_recv() {
            match message {
                Message::Complete(id, answer) if id == request && is_final(answer) => return Some(answer),
                _ => {}
            }
        }
        if !world.image().has_lock() {
            return None;
        }
        let replies = header.notify(Message::Request(request, job.clone())).await.map_or(Vec::new(), |all| all.0);
        if !replies.iter().any(|(_, reply)| *reply == Some(Answer::Yes)) {
            continue;
        }
        if std::mem::replace(&mut was_accepted, true) {
            world.count("repeated requests");
        }
        if let Some(answer) = wait_for_end(request, messages).await.filter(|answer| is_final(*answer)) {
            return Some(answer);
        }
    }
    None
}

fn is_final(answer: Answer) -> bool {
    !matches!(answer, Answer::No(Errno::ERESTART | Errno::ETIMEDOUT))
}

/// `None` after a silence, or once the lock has changed hands.
async fn wait_for_end(request: RequestId, messages: &mut UnboundedReceiver<Message>) -> Option<Answer> {
    let mut deadline = Instant::now() + SILENCE_MAX;
    loop {
        match timeout_at(deadline, messages.recv()).await.ok()?? {
            Message::Complete(id, answer) if id == request => return Some(answer),
            Message::Progress(id, ..) if id == request => deadline = Instant::now() + SILENCE_MAX,
            Message::AcquiredLock(_) | Message::ReleasedLock(_) => return None,
            _ => {}
        }
    }
}
