//! What is read ahead, and when copies may be used.

use super::*;

#[test]
fn only_misses_that_crowd_together_are_read_by_the_region() {
    for (area, reads) in [(SPAN, 8), (3 * MIB, 16)] {
        run_alone(async |rig| {
            for step in 0..16 {
                let start = step * 7 % 16 * (area / 16);
                rig.cache.read(start..start + 4096).await.unwrap();
            }
            assert_eq!(rig.disk.reads.get(), reads);
        });
    }
}

#[test]
fn copies_are_not_used_while_the_lock_is_in_doubt() {
    run_alone(async |rig| {
        rig.cache.read(0..512).await.unwrap();
        rig.disk.current.set(false);
        rig.disk.data.borrow_mut()[0] = 1;
        assert_eq!(rig.cache.read(0..512).await.unwrap()[0], 1);
    });
}

#[test]
fn a_scan_is_read_ahead_and_spares_the_hot_set() {
    run_alone(async |rig| {
        let hot = || (0..100).map(|page| page * 8192..page * 8192 + 4096);
        for range in hot().chain(hot()) {
            rig.cache.read(range).await.unwrap();
        }
        let (reads, start) = (rig.disk.reads.get(), Instant::now());
        for (_, range) in split(&(MIB..3 * MIB), 4096) {
            rig.cache.read(range).await.unwrap();
        }
        // On the virtual clock the disk takes 20 ms for a read, on average.
        assert!(start.elapsed() < (rig.disk.reads.get() - reads) as u32 * Duration::from_millis(5));
        let reads = rig.disk.reads.get();
        for range in hot() {
            rig.cache.read(range).await.unwrap();
        }
        assert_eq!(rig.disk.reads.get(), reads);
    });
}

#[test]
fn nothing_clean_is_kept_without_the_lock() {
    for sharing in [Sharing::Unwatched, Sharing::Watched, Sharing::Unlocked] {
        run_alone(async |rig| {
            rig.cache.read(0..512).await.unwrap();
            rig.sender.send(Event::Sharing(sharing)).await.unwrap();
            for byte in 1..3 {
                rig.disk.data.borrow_mut()[0] = byte;
                assert_eq!(rig.cache.read(0..512).await.unwrap()[0], byte);
            }
        });
    }
}
