//! When writes are answered, and when they leave.

use super::*;
use crate::support::concurrent::finish_all;

#[test]
fn scattered_writes_to_one_object_leave_together_within_a_second() {
    run_alone(async |rig| {
        for page in [6, 0, 2, 4, 3] {
            rig.write(page * 4096, 1, 4096).await.unwrap();
        }
        assert_eq!(rig.dirty_bytes(), 5 * 4096);
        sleep(Duration::from_millis(1002)).await;
        assert_eq!(*rig.disk.writes.borrow(), [3]);
    });
}

/// How many batches leave in each tenth of `seconds`, while each of 40 spans is written every 20 ms.
async fn batches_by_tenth(rig: &CacheRig, seconds: u64, with_misses: bool) -> Vec<usize> {
    let (began, mut counts) = (Instant::now(), Vec::new());
    for step in 0..seconds * 50 {
        for span in 0..40 {
            rig.write(span * SPAN, 1, 512).await.unwrap();
        }
        if with_misses && step % 25 == 0 {
            let (cache, start) = (rig.cache.clone(), step / 25 * SPAN + 8192);
            spawn_local(async move { cache.read(start..start + 512).await.unwrap() });
        }
        tokio::time::sleep_until(began + Duration::from_millis(20 * step + 20)).await;
        assert!(rig.cache.state().dirty.open_batches().is_none_or(|(opened, _)| opened.elapsed().as_millis() <= 1000));
        if step % 5 == 4 {
            counts.push(rig.disk.writes.take().len());
        }
    }
    counts
}

#[test]
fn batches_leave_evenly_while_reads_miss_and_no_more_often() {
    for (with_misses, burst_max) in [(false, 40..=40), (true, 4..=6)] {
        run_alone(async |rig| {
            let counts = batches_by_tenth(rig, 6, with_misses).await;
            assert!(burst_max.contains(counts.iter().max().unwrap()), "{counts:?}");
            assert!((195..=205).contains(&counts[10..].iter().sum::<usize>()), "{counts:?}");
        });
    }
}

#[test]
fn a_store_that_falls_behind_gets_no_more_batches_before_their_age() {
    run_alone(async |rig| {
        rig.disk.full.set(true);
        rig.cache.read(MIB..MIB + 512).await.unwrap();
        let tenths = departures(rig, 0..40).await;
        assert_eq!(tenths, [[0; 2].as_slice(), &[10; 38]].concat());
    });
}

/// Writes to each of `spans`, and gives the tenths of a second in which batches leave during the next eleven.
async fn departures(rig: &CacheRig, spans: Range<u64>) -> Vec<u64> {
    let (began, mut tenths) = (Instant::now(), Vec::new());
    for span in spans {
        rig.write(span * SPAN, 1, 512).await.unwrap();
    }
    for tenth in 0..11 {
        tokio::time::sleep_until(began + Duration::from_millis(100 * tenth + 95)).await;
        tenths.extend(rig.disk.writes.take().iter().map(|_| tenth));
    }
    tenths
}

#[test]
fn batches_leave_early_only_in_company_and_soon_after_a_miss() {
    run_alone(async |rig| {
        for (page, pause, spans, tenths) in [(0, 0, 2, &[5, 10][..]), (2, 0, 1, &[10]), (4, 1, 2, &[10, 10])] {
            sleep(Duration::from_secs(3)).await;
            rig.cache.read(MIB + page * 4096..MIB + page * 4096 + 512).await.unwrap();
            sleep(Duration::from_secs(pause)).await;
            assert_eq!(departures(rig, 0..spans).await, tenths);
        }
    });
}

#[test]
fn batches_that_are_stuck_give_their_turns_to_no_other() {
    for stuck in [1, 20] {
        run_alone(async |rig| {
            rig.disk.full.set(true);
            assert_eq!(departures(rig, 0..stuck).await, vec![10; stuck as usize]);
            assert_eq!(departures(rig, 0..stuck).await, [0; 0]);
            rig.cache.read(2 * MIB..2 * MIB + 512).await.unwrap();
            assert_eq!(departures(rig, 20..21).await, [10]);
        });
    }
}

#[test]
fn a_steady_writer_does_not_starve_a_flush() {
    run_alone(async |rig| {
        let writer = async {
            loop {
                rig.write(0, 1, 4096).await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
        };
        let flushes = async {
            for _ in 0..20 {
                timeout(Duration::from_millis(50), rig.cache.flush()).await.unwrap().unwrap();
            }
        };
        tokio::select! { biased; _ = writer => {} () = flushes => {} }
        assert_eq!(rig.stable(0), 1);
    });
}

#[test]
fn the_writes_of_a_client_that_flushes_each_do_not_wait_for_the_flush() {
    run_alone(async |rig| {
        for round in 0..6 {
            rig.write(0, round + 1, 4096).await.unwrap();
            sleep(Duration::from_millis(50)).await;
            assert_eq!(rig.dirty_bytes() == 0, round >= 4);
            rig.cache.flush().await.unwrap();
            assert_eq!(rig.stable(0), round + 1);
        }
    });
}

#[test]
fn flushes_that_wait_together_each_end_with_their_own_writes() {
    run_alone(async |rig| {
        let commit = async |span: u64| {
            sleep(Duration::from_millis(span)).await;
            rig.write(span * SPAN, 1, 4096).await.unwrap();
            timeout(Duration::from_millis(16), rig.cache.flush()).await.unwrap().unwrap();
            assert!((0..=span).all(|earlier| rig.stable((earlier * SPAN) as usize) == 1));
        };
        join_all((0..40).map(commit)).await;
    });
}

#[test]
fn a_small_write_passes_a_large_one_that_is_paced() {
    run_alone(async |rig| {
        // The store seems to take 300 ms for a page.
        rig.cache.state().throttle.note_commit(1, true);
        sleep(Duration::from_millis(300)).await;
        rig.cache.state().throttle.note_commit(1, true);
        rig.disk.full.set(true);
        rig.burst(MIB / 4).await;
        let began = Instant::now();
        let wait = async |offset: u64, length: usize| rig.write(offset, 1, length).await.map(|()| began.elapsed());
        let (large, small) = tokio::try_join!(wait(MIB, 128 << 10), wait(2 * MIB, 4096)).unwrap();
        assert_eq!((large.as_millis(), small.as_millis()), (18, 0));
    });
}

#[test]
fn fua_waits_only_for_its_own_object() {
    run_alone(async |rig| {
        rig.write(0, 1, 4096).await.unwrap();
        rig.cache.write(vec![Extent { offset: SPAN, data: vec![2; 512].into() }], Durability::Now).await.unwrap();
        assert_eq!((rig.stable(SPAN as usize), rig.dirty_bytes()), (2, 4096));
    });
}

#[test]
fn a_drain_holds_back_later_writes_until_resume() {
    run_alone(async |rig| {
        let (large, drained) = tokio::join!(biased; rig.write(0, 1, 2 * MIB as usize), rig.sender.send(Event::Drain));
        assert_eq!((large.is_ok(), drained.is_ok(), rig.stable(2 * MIB as usize - 1)), (true, true, 1));
        let resume = async {
            sleep(Duration::from_secs(3)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.sender.send(Event::Resume).await
        };
        let start = Instant::now();
        let later = async { rig.write(0, 2, 512).await.map(|()| start.elapsed().as_secs()) };
        assert_eq!(tokio::try_join!(later, resume).unwrap().0, 3);

        rig.sender.send(Event::Drain).await.unwrap();
        rig.disk.fault.set(Some(Kind::ReadOnly));
        assert_eq!(rig.write(0, 3, 512).await.unwrap_err().kind(), Kind::ReadOnly);
    });
}

#[test]
fn a_large_write_around_the_cache_replaces_older_copies() {
    run_alone(async |rig| {
        rig.cache.read(8192..12288).await.unwrap();
        rig.write(0, 1, 8192).await.unwrap();
        let data = vec![2; MIB as usize].into();
        rig.cache.write(vec![Extent { offset: 512, data }], Durability::Now).await.unwrap();
        assert_eq!((rig.stable(512), rig.dirty_bytes()), (2, 512));
        assert_eq!(rig.cache.read(0..12288).await.unwrap(), [[1; 512].as_slice(), &[2; 11776]].concat());
    });
}

#[test]
fn only_batches_that_a_flush_needs_together_are_grouped() {
    run_alone(async |rig| {
        let write = |span, durability| {
            rig.cache.write(vec![Extent { offset: span * SPAN, data: vec![1; 512].into() }], durability)
        };
        let write_all = async |spans: u64, durability| {
            finish_all((0..spans).map(|span| write(span, durability))).await.unwrap();
        };
        for (spans, grouped) in [(1, 0), (2, 2), (8, 8), (8, 8)] {
            write_all(spans, Durability::OnFlush).await;
            rig.cache.flush().await.unwrap();
            assert_eq!(rig.disk.grouped_writes.take(), grouped);
        }
        // By now they leave before their flush has come.
        write_all(8, Durability::OnFlush).await;
        sleep(Duration::from_millis(100)).await;
        assert_eq!(rig.disk.grouped_writes.take(), 8);
        rig.cache.flush().await.unwrap();
        // Each of these has a client that waits for it alone.
        write_all(8, Durability::Now).await;
        assert_eq!(rig.disk.grouped_writes.take(), 0);
        // These end the pattern, and leave for their age.
        write_all(8, Durability::OnFlush).await;
        sleep(Duration::from_secs(2)).await;
        assert_eq!((rig.dirty_bytes(), rig.disk.grouped_writes.take()), (0, 0));
    });
}

#[test]
fn no_group_has_a_batch_that_a_waiting_flush_does_not_need() {
    run_alone(async |rig| {
        let commit = async |spans: Range<u64>| {
            for span in spans {
                rig.write(span * SPAN, 1, 512).await.unwrap();
            }
            rig.cache.flush().await.unwrap();
        };
        // The later rounds have the pattern of a client that flushes often.
        for _ in 0..8 {
            join_all([commit(0..2), commit(2..5), commit(5..9)]).await;
            assert_eq!((rig.disk.writes.take().len(), rig.disk.grouped_writes.take()), (9, 2));
        }
        rig.disk.full.set(true);
        let behind_a_stuck_flush = async {
            sleep(Duration::from_millis(100)).await;
            let resume = async {
                sleep(Duration::from_secs(2)).await;
                rig.disk.full.set(false);
            };
            tokio::join!(commit(2..9), resume)
        };
        tokio::join!(commit(0..2), behind_a_stuck_flush);
        assert_eq!((rig.disk.writes.take().len(), rig.disk.grouped_writes.take()), (9, 2));
    });
}

#[test]
fn rewrites_that_wait_behind_a_group_do_not_join_their_flushes() {
    run_alone(async |rig| {
        let commit = async |after_micros, spans: Range<u64>| {
            sleep(Duration::from_micros(after_micros)).await;
            for span in spans {
                rig.write(span * SPAN, 1, 512).await.unwrap();
            }
            rig.cache.flush().await.unwrap();
        };
        // In some rounds, both writes of the group end at the same time.
        for _ in 0..100 {
            join_all([commit(0, 0..2), commit(1000, 0..1), commit(1000, 1..2)]).await;
            assert_eq!((rig.disk.writes.take().len(), rig.disk.grouped_writes.take()), (4, 2));
        }
    });
}
