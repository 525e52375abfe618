//! What the cache keeps, and how it gives memory back.

use super::*;

#[test]
fn a_limit_frees_memory_and_loses_no_write() {
    run_alone(async |rig| {
        for page in (0..200).rev() {
            rig.cache.read(MIB + page * 8192..MIB + page * 8192 + 4096).await.unwrap();
        }
        rig.disk.full.set(true);
        rig.burst(BURST_BYTES).await;
        rig.cache.set_limit(MIB / 4);
        let status = rig.cache.status();
        assert_eq!((status.size_bytes, status.clean_bytes, status.dirty_bytes), (MIB / 4, 0, BURST_BYTES));
        assert!(rig.cache.used_bytes() > BURST_BYTES);

        rig.disk.full.set(false);
        rig.cache.flush().await.unwrap();
        rig.cache.set_limit(MIB / 4);
        assert!(rig.cache.used_bytes() <= MIB / 4 && rig.file.metadata().unwrap().blocks() * 512 <= MIB / 8);
        assert_eq!(rig.stable(BURST_BYTES as usize - 1), 1);
        rig.cache.set_limit(u64::MAX);
        assert_eq!(rig.cache.limit(), MIB);
    });
}

#[test]
fn written_pages_are_kept_only_for_a_client_that_reads() {
    run_alone(async |rig| {
        let is_kept = async |page: u64| {
            rig.write(page * 4096, 1, 4096).await.and(rig.cache.flush().await).unwrap();
            rig.cache.state().clean.contains(page)
        };
        for page in 0..300 {
            assert_eq!(is_kept(page).await, page < 256);
        }
        rig.cache.read(2 * MIB..2 * MIB + 512).await.unwrap();
        assert!(is_kept(300).await);
    });
}

#[test]
fn reclaiming_frees_slots_once_their_pages_are_stored_and_does_not_wait_for_ever() {
    run_alone(async |rig| {
        let allocated = || rig.file.metadata().unwrap().blocks() * 512;
        rig.disk.full.set(true);
        rig.burst(BURST_BYTES).await;
        rig.cache.reclaim(MIB).unwrap().await;
        assert_eq!((rig.dirty_bytes(), rig.stable(0)), (BURST_BYTES, 0));
        assert!(rig.cache.reclaim(MIB).is_none());
        rig.disk.full.set(false);
        sleep(Duration::from_secs(1)).await;
        rig.cache.reclaim(MIB).unwrap().await;
        assert!(allocated() <= MIB / 6 && rig.cache.reclaim(MIB).is_none());
        rig.cache.flush().await.unwrap();
        assert!(rig.disk.stable.borrow()[..BURST_BYTES as usize].iter().all(|byte| *byte == 1));
    });
}

#[test]
fn the_memory_of_a_burst_goes_back_while_a_trickle_goes_on() {
    run_alone(async |rig| {
        let allocated = || rig.file.metadata().unwrap().blocks() * 512;
        rig.burst(2 * MIB).await;
        assert!(allocated() >= BURST_BYTES);
        for step in 0..40 {
            rig.write(step * 4096, 2, 4096).await.unwrap();
            sleep(Duration::from_millis(400)).await;
        }
        assert!(allocated() <= MIB / 8);
        rig.cache.flush().await.unwrap();
        assert!(rig.disk.stable.borrow()[..40 * 4096].iter().all(|byte| *byte == 2));
    });
}
