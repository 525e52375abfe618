//! Writes to a disk that fails, is full, or may no longer be ours.

use super::*;

#[test]
fn a_failed_write_back_fails_flushes_and_stays_dirty() {
    run_alone(async |rig| {
        rig.disk.fault.set(Some(Kind::NoSpace));
        rig.write(0, 1, 8192).await.unwrap();
        for _ in 0..3 {
            assert_eq!(rig.cache.flush().await.unwrap_err().kind(), Kind::NoSpace);
        }
        rig.write(4096, 2, 512).await.unwrap();
        assert_eq!(rig.write(MIB, 3, 2 * MIB as usize).await.unwrap_err().kind(), Kind::NoSpace);
        assert_eq!(rig.cache.read(4095..4097).await.unwrap(), [1, 2][..]);
        rig.disk.fault.set(None);
        sleep(Duration::from_millis(100)).await;
        rig.cache.flush().await.unwrap();
        assert_eq!([0, 4096, 4608].map(|offset| rig.stable(offset)), [1, 2, 1]);
    });
}

#[test]
fn a_write_that_has_failed_is_never_sent_again() {
    use Durability::{Now, OnFlush};
    // The writes that are answered before it, and then the one that fails.
    for (mode, answered, durability, length) in [
        (Mode::None, 0, OnFlush, 4096),
        (Mode::Writethrough, 0, OnFlush, 512),
        (Mode::Auto, 0, Now, 4096),
        (Mode::Auto, 1, Now, 4096),
        (Mode::Auto, 11, OnFlush, 2 * SPAN),
        (Mode::Auto, 0, OnFlush, MIB),
    ] {
        run(0, mode, Sharing::Exclusive, async |rig| {
            rig.disk.fault.set(Some(Kind::TimedOut));
            rig.burst(answered * SPAN / 2).await;
            let failing = vec![Extent { offset: 8192, data: vec![2; length as usize].into() }];
            assert!(rig.cache.write(failing, durability).await.is_err(), "{mode:?} {length}");
            rig.disk.fault.set(None);
            sleep(Duration::from_secs(1)).await;
            rig.cache.flush().await.unwrap();
            assert!(!rig.disk.data.borrow().contains(&2), "{mode:?} {length}");
            assert_eq!(rig.cache.read(8192..8193).await.unwrap()[0], u8::from(answered > 0));
        });
    }
}

#[test]
fn a_write_that_waits_behind_a_refused_one_fails_and_is_dropped() {
    run_alone(async |rig| {
        rig.disk.fault.set(Some(Kind::NoSpace));
        rig.write(0, 1, 4096).await.unwrap();
        assert!(rig.cache.flush().await.is_err());
        assert!(rig.cache.write(vec![Extent { offset: 0, data: vec![2; 512].into() }], Durability::Now).await.is_err());
        rig.disk.fault.set(None);
        rig.cache.flush().await.unwrap();
        assert_eq!(rig.stable(0), 1);
    });
}

#[test]
fn only_answered_writes_are_left_to_recover() {
    run(0, Mode::Auto, Sharing::Watched, async |rig| {
        rig.disk.full.set(true);
        let looked = async {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.disk.full.set(false);
            Ok(())
        };
        tokio::try_join!(rig.write(0, 1, 4096), looked).unwrap();
    });
}

#[test]
fn no_write_is_answered_while_the_lock_is_in_doubt() {
    run_alone(async |rig| {
        rig.disk.current.set(false);
        let confirmed = async {
            sleep(Duration::from_secs(5)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.disk.current.set(true);
            Ok(())
        };
        tokio::try_join!(rig.write(0, 1, 4096), confirmed).unwrap();
    });
}

#[test]
fn a_fence_is_for_good() {
    run_alone(async |rig| {
        rig.write(0, 1, 4096).await.unwrap();
        rig.disk.fault.set(Some(Kind::Fenced));
        assert!(rig.cache.flush().await.is_err());
        rig.disk.fault.set(None);
        sleep(Duration::from_secs(10)).await;
        assert!(rig.cache.read(0..1).await.is_err() && rig.write(0, 1, 512).await.is_err());
        assert!(rig.cache.close().await.unwrap_err().to_string().starts_with("4 KiB of writes did not reach"));
        assert_eq!(rig.disk.data.borrow()[0], 0);
    });
}

#[test]
fn a_discard_passes_writes_that_wait_for_space_unless_they_overlap() {
    run_alone(async |rig| {
        rig.disk.full.set(true);
        let discards = async {
            rig.cache.clear(2 * MIB..3 * MIB, Clear::Discard, Durability::OnFlush).await?;
            let overlapping = rig.cache.clear(2 * MIB - 512..3 * MIB, Clear::Discard, Durability::OnFlush);
            let free_space = async { rig.disk.full.set(false) };
            tokio::join!(biased; overlapping, free_space).0
        };
        tokio::try_join!(biased; rig.write(0, 1, 2 * MIB as usize), discards).unwrap();
        assert_eq!(rig.cache.read(2 * MIB - 513..2 * MIB - 511).await.unwrap(), [1, 0][..]);
    });
}

#[test]
fn a_discard_passes_a_drain_that_waits_for_space() {
    for (mode, length) in [(Mode::Auto, 512), (Mode::Writethrough, MIB as usize)] {
        run(0, mode, Sharing::Exclusive, async |rig| {
            rig.disk.full.set(true);
            let discard = async {
                sleep(Duration::from_secs(5)).await;
                rig.cache
                    .clear(MIB..2 * MIB, Clear::Discard, Durability::OnFlush)
                    .await
                    .map(|()| rig.disk.full.set(false))
            };
            tokio::try_join!(biased; rig.write(0, 1, length), rig.sender.send(Event::Drain), discard).unwrap();
            assert_eq!(rig.stable(0), 1);
        });
    }
}
