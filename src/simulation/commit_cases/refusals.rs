//! What a refusal costs a mapping that is alive, and a log that must cause none.

use std::future::pending;
use std::time::Duration;

use tokio::time::sleep;

use super::mapping::{TestMapping, TestRole};
use super::neighbours::create_dead_neighbour;
use super::{MODES, in_turn, run};
use crate::commit_log::CommitMode::{Data, Journal};

#[test]
fn a_refused_mapping_seldom_reads_the_log_and_goes_on_once_that_is_back() {
    run(2, &["recovered commits"], async |world, seed| {
        let other = create_dead_neighbour(world).await;
        let waiting = TestMapping::new(world, in_turn(&[Data, Journal], seed), None);
        let life = async |client| {
            let worker = waiting.start(client, TestRole::First).await.unwrap();
            TestMapping::local(world).leave_commits().await;
            let path = world.log_disk.paths().remove(0);
            world.log_disk.move_log("/saved/log".as_ref());
            other.log_disk.move_log(&path);

            let before = world.counted("logs read");
            for _ in 0..5 {
                let error = worker.stack.top.wait_until_writable().await.expect_err("it is not refused");
                assert!(error.to_string().contains("is that of another image"), "{error}");
                sleep(Duration::from_secs(10)).await;
            }
            assert_eq!(world.counted("logs read") - before, 2, "the log is read too often or too seldom");

            other.log_disk.move_log("/saved/other".as_ref());
            world.log_disk.move_log(&path);
            sleep(Duration::from_secs(35)).await;
            waiting.take_on(&worker).await;
            waiting.change(&worker, true).await;
        };
        waiting.process(pending::<()>(), life).await;
    });
}

#[test]
fn a_log_that_is_sent_and_cannot_be_removed_causes_no_refusal() {
    run(6, &["logs left after a replay", "logs left after an unmap"], async |world, seed| {
        let mapping = TestMapping::local(world);
        if in_turn(&[true, false], seed) {
            mapping.leave_commits().await;
            world.count("logs left after a replay");
            world.log_disk.refuses_removals.set(true);
        } else {
            world.log_disk.refuses_removals.set(true);
            mapping.visit(TestRole::First).await.unwrap();
            world.count("logs left after an unmap");
        }
        // The journal goes on without the log.
        TestMapping::new(world, Journal, None).visit(TestRole::First).await.unwrap();
        assert!(world.log_disk.has_log() && world.counted("refused removals") > 0);

        world.log_disk.refuses_removals.set(false);
        let next = TestMapping::new(world, in_turn(&MODES, seed), Some("/logs"));
        next.visit(TestRole::First).await.expect("refused for no reason");
        assert!(!world.log_disk.has_log());
    });
}
