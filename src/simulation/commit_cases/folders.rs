//! A folder that is in memory, and a log that is not in the folder of the next mapping.

use std::future::pending;
use std::path::Path;

use super::mapping::{TestMapping, TestRole};
use super::{MODES, in_turn, run};
use crate::commit_log::CommitMode::{Data, Journal, Local};

#[test]
fn a_folder_in_memory_never_has_a_log() {
    run(2, &["fallbacks after a kill", "fallbacks after a restart"], async |world, seed| {
        let mapping = TestMapping::local(world);
        world.log_disk.is_in_memory.set(true);
        let error = mapping.crash(TestRole::First).await.expect_err("a folder in memory is accepted");
        assert_eq!(error.to_string(), "cannot keep a commit log in /logs: it is in memory");
        assert!(!world.has_marker() && !world.log_disk.has_log());
        // These only look there.
        TestMapping::new(world, in_turn(&[Data, Journal], seed), Some("/logs")).visit(TestRole::First).await.unwrap();

        // A device that exists must go on if its disk is unmounted, and leaves the folder in memory.
        world.log_disk.is_in_memory.set(false);
        mapping.visit(TestRole::First).await.unwrap();
        world.log_disk.is_in_memory.set(true);
        for (role, what) in
            [(TestRole::Upgrade, "fallbacks after a restart"), (TestRole::Recovery, "fallbacks after a kill")]
        {
            let life = async |client| {
                let worker = mapping.start(client, role).await.unwrap();
                mapping.work_until_killed(&worker).await;
                worker.image.commit_status()
            };
            let status = mapping.process(pending::<()>(), life).await.unwrap();
            assert!(!world.has_marker() && !world.log_disk.has_log(), "a log is made in memory");
            assert_eq!(
                (status.mode, &*status.reason.unwrap()),
                (Journal, "the commit log has failed: it is in memory")
            );
            world.count(what);
        }
        mapping.cut_power().await;
        TestMapping::new(world, Data, None).visit(TestRole::First).await.unwrap();
    });
}

#[test]
fn a_log_is_found_wherever_the_marker_or_the_flag_says() {
    let places = ["logs found without a folder", "logs found from another folder", "logs found after a move"];
    run(9, &places, async |world, seed| {
        TestMapping::local(world).leave_commits().await;
        let (place, recoveries) = (in_turn(&places, seed), world.counted("recovered commits"));
        let next = match place {
            "logs found without a folder" => TestMapping::new(world, in_turn(&[Data, Journal], seed), None),
            _ => TestMapping::new(world, in_turn(&MODES, seed / 3), Some("/other")),
        };
        if place == "logs found after a move" {
            world.log_disk.move_log(&Path::new("/other").join(world.log_disk.paths()[0].file_name().unwrap()));
            let error =
                TestMapping::local(world).visit(TestRole::First).await.expect_err("a missing log is not noticed");
            assert!(error.to_string().contains("was not found"), "{error}");
        }
        assert_eq!(next.crash(TestRole::First).await.unwrap(), next.config.commit.mode);
        assert!(world.counted("recovered commits") > recoveries);
        let folders = Vec::from_iter(world.log_disk.paths().iter().map(|path| path.parent().unwrap().to_owned()));
        assert_eq!(folders, Vec::from_iter((next.config.commit.mode == Local).then_some(Path::new("/other"))));
        world.count(place);

        next.cut_power().await;
        TestMapping::local(world).visit(TestRole::First).await.unwrap();
        assert!(!world.has_marker() && !world.log_disk.has_log());
    });
}
