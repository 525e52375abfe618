//! The log of another image in the same folder. The disk itself refuses to let that be written, replaced or removed.

use std::rc::Rc;

use futures_util::FutureExt;

use super::mapping::{TestMapping, TestRole};
use super::{MODES, in_turn, prepare, run};
use crate::commit_log::CommitMode::{Journal, Local};
use crate::simulation::cluster::OwnedOp;
use crate::simulation::drive;
use crate::simulation::world::World;

/// A world on the same disk. Its image differs only in its namespace.
fn create_neighbour(world: &Rc<World>) -> Rc<World> {
    let other = World::create(world.pick(0..u64::MAX));
    prepare(&other);
    other.spec.set("rbd/other/disk");
    other.osd.borrow_mut().write("rbd_directory", 0, 0, &[OwnedOp::CreateNew]).unwrap();
    other.log_disk.neighbour.replace(Rc::downgrade(world));
    world.log_disk.neighbour.replace(Rc::downgrade(&other));
    other
}

/// One that has lost its power, and needs its log.
pub async fn create_dead_neighbour(world: &Rc<World>) -> Rc<World> {
    let other = create_neighbour(world);
    drive(&other, TestMapping::local(&other).leave_commits().boxed_local()).await;
    other
}

#[test]
fn two_mappings_share_a_folder() {
    let expected = ["writes beside another image's log", "commits in both logs alone", "recovered commits"];
    run(4, &expected, async |world, seed| {
        let other = create_neighbour(world);
        let (ours, theirs) = (TestMapping::local(world), TestMapping::local(&other));
        let mut role = TestRole::First;
        for turn in seed..seed + 3 {
            let cuts_power = in_turn(&[true, false], turn);
            let live = async |mapping: &TestMapping| {
                assert_eq!(mapping.crash(role).await.unwrap(), Local);
                if cuts_power {
                    mapping.cut_power().await;
                }
            };
            tokio::join!(biased; live(&ours), drive(&other, live(&theirs).boxed_local()));
            if world.check_local_commits() > 0 && other.check_local_commits() > 0 {
                world.count("commits in both logs alone");
            }
            role = if cuts_power { TestRole::First } else { TestRole::Recovery };
        }
        ours.visit(role).await.unwrap();
        assert!(!world.log_disk.has_log() && other.log_disk.has_log());
        drive(&other, theirs.visit(role).map(Result::unwrap).boxed_local()).await;
    });
}

#[test]
fn the_log_of_another_image_is_left_alone() {
    run(3, &["refusals", "refusals with --discard-commits", "fallbacks"], async |world, seed| {
        let other = create_dead_neighbour(world).await;
        let (theirs, bytes) = (other.log_disk.paths().remove(0), other.log_disk.bytes());
        let mapping = TestMapping::local(world);
        mapping.leave_commits().await;

        // It is put in the place of a log that is needed.
        let ours = world.log_disk.paths().remove(0);
        world.log_disk.move_log("/saved/log".as_ref());
        other.log_disk.move_log(&ours);
        let is_refused = async |turn| {
            let mut next = TestMapping::new(world, in_turn(&MODES, seed), Some("/logs"));
            next.config.commit.may_discard = in_turn(&[false, true], turn);
            let error = next.visit(TestRole::First).await.err().map(|error| error.to_string()).unwrap_or_default();
            let advice = "is that of another image, rbd/other/disk; move it away";
            assert!(error.ends_with(advice), "it is not refused as another image's log: {error}");
            world.count(if next.config.commit.may_discard { "refusals with --discard-commits" } else { "refusals" });
        };
        is_refused(seed).await;
        other.log_disk.move_log(&theirs);
        world.log_disk.move_log(&ours);
        mapping.visit(TestRole::First).await.unwrap();

        // It is put there while there is none. A device that exists must go on.
        other.log_disk.move_log(&ours);
        is_refused(seed + 1).await;
        assert_eq!(mapping.crash(TestRole::Upgrade).await.unwrap(), Journal);
        world.count("fallbacks");
        other.log_disk.move_log(&theirs);
        assert_eq!(mapping.crash(TestRole::Recovery).await.unwrap(), Local);

        assert!(other.log_disk.bytes() == bytes);
        drive(&other, TestMapping::local(&other).visit(TestRole::First).map(Result::unwrap).boxed_local()).await;
    });
}
