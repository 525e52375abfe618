//! `nbd restart`: a new worker opens the image while the old one serves, and then takes its place.

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::mapping::{TestMapping, TestRole};
use super::{MODES, in_turn, run};
use crate::commit_log::CommitMode::{Data, Journal, Local};
use crate::disk::TakeoverCause;
use crate::simulation::world::World;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Starting,
    OldServes,
    NewIsOpen,
    OldHasDied,
    OldHasHandedOver,
}

/// Takes the steps of the supervisor and of both workers. The last of them is killed, at the latest after some work.
pub async fn restart(world: &World, mapping: &TestMapping, role: TestRole) {
    let (step, mode) = (watch::Sender::new(Step::Starting), mapping.config.commit.mode);
    let reached = async |wanted: Step| *step.subscribe().wait_for(|step| *step >= wanted).await.unwrap();
    let (victims, time) = (world.choose(&[0, 0, 1, 2, 2]), world.pause(&[100, 500]));
    let death = async |rank: u64| {
        reached(Step::NewIsOpen).await;
        if rank <= victims { sleep(time).await } else { pending().await }
    };
    let old = async |client| {
        let (worker, is_over) = (mapping.start(client, role).await.unwrap(), Cell::new(false));
        step.send_replace(Step::OldServes);
        let drain = async {
            reached(Step::NewIsOpen).await;
            if worker.image.commit_status().lag_bytes > 0 {
                world.count("restarts with commits in the log alone");
            }
            worker.stack.cache.force_writethrough(true);
            worker.stack.cache.store_answered().await.unwrap();
            is_over.set(true);
        };
        tokio::join!(biased; mapping.work(&worker, || is_over.get()), drain);
        let leaves_lock = worker.stack.hand_over().await.unwrap();
        assert_eq!(leaves_lock, mapping.config.exclusive);
        let has_log = world.log_disk.creator() == Some(client);
        assert!(world.journal.borrow().is_committed() && !has_log, "something is left to replay");
        let (clients, dirty_file) = &mut *mapping.folder.workers.borrow_mut();
        clients.retain(|_| leaves_lock);
        *dirty_file = None;
        if mapping.keys.is_none() {
            world.check_store(true);
        }
    };
    let old = async {
        let has_ended = mapping.process(death(1), old).await.is_some();
        step.send_replace(if has_ended { Step::OldHasHandedOver } else { Step::OldHasDied });
        if !has_ended {
            world.count("old workers killed in a restart");
        }
    };
    let new = async |client| {
        reached(Step::OldServes).await;
        let worker = mapping.open(client, TestRole::Upgrade).await.unwrap();
        sleep(Duration::from_millis(world.pick(0..50))).await;
        step.send_replace(Step::NewIsOpen);
        if reached(Step::OldHasDied).await == Step::OldHasDied {
            return worker.stack.close().await.unwrap();
        }
        if mapping.config.exclusive {
            worker.stack.take_over_exclusively(mapping.recovery(TakeoverCause::Restart)).await.unwrap();
            world.count("restarts that keep the lock");
        }
        mapping.take_on(&worker).await;
        mapping.work_until_killed(&worker).await;
        assert_eq!(worker.image.commit_status().mode, mode);
        world.count(match mode {
            Data => "restarts with --commit data",
            Journal => "restarts with --commit journal",
            Local => "restarts with --commit local",
        });
    };
    if tokio::join!(biased; old, mapping.process(death(2), new)).1.is_none() {
        world.count("new workers killed in a restart");
    }
}

#[test]
fn a_restart_loses_nothing_even_if_it_is_cut_short() {
    let expected = [
        "restarts with --commit data",
        "restarts with --commit journal",
        "restarts with --commit local",
        "restarts with commits in the log alone",
        "restarts that keep the lock",
        "old workers killed in a restart",
        "new workers killed in a restart",
        "power cuts",
        "recovered commits",
    ];
    run(18, &expected, async |world, seed| {
        let mut mapping = TestMapping::new(world, in_turn(&MODES, seed), Some("/logs"));
        mapping.config.exclusive = in_turn(&[false, true], seed);
        let mut role = TestRole::First;
        for _ in 0..2 {
            restart(world, &mapping, role).await;
            role = mapping.choose_recovery().await;
        }
        mapping.visit(role).await.unwrap();
        world.check_store(true);
    });
}
