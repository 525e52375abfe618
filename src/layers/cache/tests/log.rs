//! The cache over a disk with a write-ahead log.

use super::*;

#[test]
fn a_batch_is_due_once_the_log_keeps_128_mib_for_it() {
    run_alone(async |rig| {
        let settle = || sleep(Duration::from_millis(50));
        rig.disk.log_end.set(Some(0));
        rig.write(SPAN, 2, REWRITE_BYTES as usize).await.unwrap();
        rig.fill_log(128 * MIB - REWRITE_BYTES).await;
        settle().await;
        assert_eq!((rig.disk.writes.borrow().len(), rig.disk.oldest_dirty.get()), (0, Some(0)));
        // The second batch is one write younger.
        for (batches, oldest_dirty) in [(1, Some(REWRITE_BYTES)), (2, None)] {
            rig.write(0, 1, REWRITE_BYTES as usize).await.unwrap();
            settle().await;
            assert_eq!((rig.disk.writes.borrow().len(), rig.disk.oldest_dirty.get()), (batches, oldest_dirty));
            assert_eq!(rig.disk.data.borrow()[SPAN as usize], 2);
        }
    });
}

#[test]
fn writes_wait_while_the_log_keeps_512_mib() {
    run_alone(async |rig| {
        rig.disk.log_end.set(Some(0));
        rig.disk.full.set(true);
        timeout(Duration::from_secs(1), rig.fill_log(512 * MIB)).await.unwrap();
        let free_space = async {
            sleep(Duration::from_secs(5)).await;
            rig.cache.flush().await.unwrap();
            assert_eq!((rig.disk.log_end.get(), rig.disk.oldest_dirty.get()), (Some(512 * MIB), Some(0)));
            rig.disk.full.set(false);
            Ok(())
        };
        tokio::try_join!(rig.write(SPAN, 2, 512), free_space).unwrap();
        assert!(rig.disk.oldest_dirty.get() >= Some(128 * MIB));
    });
}
