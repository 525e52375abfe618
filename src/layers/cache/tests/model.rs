//! Random requests, against a byte model.

use super::*;

/// One client of several. It owns `region`, whose ends share pages and sectors with its neighbours' regions.
async fn client(rig: &CacheRig, seed: u64, region: Range<u64>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut model = vec![0u8; (region.end - region.start) as usize];
    let mut next = region.start;
    for step in 0..150 {
        let unit = random.choice([1, 512, 512, 4096, 4096]).unwrap();
        let near = [region.start, next, next, random.u64(region.clone())][random.usize(..4)];
        let start = (near + random.u64(0..2) * random.u64(0..9000)).next_multiple_of(unit).min(region.end - 1);
        let longest = random.choice([600, 9000, 9000, 200_000]).unwrap();
        let range = start..(start + random.u64(1..longest)).next_multiple_of(unit).min(region.end);
        next = range.end;
        let within = relative(&range, region.start);
        let durability = if random.u8(..8) == 0 { Durability::Now } else { Durability::OnFlush };
        let is_stable = |range: &Range<u64>, model: &[u8]| {
            rig.disk.stable.borrow()[relative(range, 0)] == model[relative(range, region.start)]
        };
        let what = format!("seed {seed}, step {step}, {range:?}");
        match random.u8(..20) {
            kind @ 0..9 => {
                model[within.clone()].fill(if kind < 7 { random.u8(1..) } else { 0 });
                let extent = Extent { offset: start, data: Bytes::copy_from_slice(&model[within]) };
                match kind {
                    0..7 => rig.cache.write(vec![extent], durability).await.unwrap(),
                    _ => rig.cache.clear(range.clone(), Clear::Zero, durability).await.unwrap(),
                }
                assert!(durability == Durability::OnFlush || is_stable(&range, &model), "{what}");
            }
            9..16 => assert!(rig.cache.read(range).await.unwrap() == model[within], "{what}"),
            16 => {
                rig.cache.flush().await.unwrap();
                assert!(is_stable(&region, &model), "{what}");
            }
            17 => {
                let mut rest = &model[within];
                for run in rig.cache.allocation(range).await.unwrap() {
                    let described = rest.split_off(..run.length as usize).unwrap();
                    assert!(!run.hole || described.iter().all(|byte| *byte == 0), "{what}");
                }
                assert!(rest.is_empty(), "{what}");
            }
            // Nobody waits for this one, so later writes are committed while it is in flight.
            18 => drop(spawn_local({
                let cache = rig.cache.clone();
                async move { cache.read(range).await.unwrap() }
            })),
            _ => sleep(Duration::from_millis(random.u64(..700))).await,
        }
    }
    assert!(rig.cache.read(region).await.unwrap() == model, "seed {seed}");
}

#[test]
fn concurrent_clients_match_a_byte_model() {
    let policies = [
        (Mode::Auto, Sharing::Exclusive),
        (Mode::Auto, Sharing::Exclusive),
        (Mode::Auto, Sharing::Unwatched),
        (Mode::Writethrough, Sharing::Exclusive),
        (Mode::None, Sharing::Exclusive),
    ];
    for (seed, (mode, sharing)) in (0..60).zip(policies.into_iter().cycle()) {
        run(seed, mode, sharing, async |rig| {
            let edges = [0, 30_000, 70_000, MIB + 100, 2 * MIB + 512, SIZE];
            // Every other cache has a share that keeps changing.
            let (cache, mut random) = (rig.cache.clone(), fastrand::Rng::with_seed(seed));
            spawn_local(async move {
                while seed % 2 == 1 && !cache.state().closed {
                    cache.set_limit(random.u64(MIB / 8..2 * MIB));
                    sleep(Duration::from_millis(random.u64(1..200))).await;
                }
            });
            join_all(edges.windows(2).map(|edge| client(rig, seed * SIZE + edge[0], edge[0]..edge[1]))).await;
            rig.cache.close().await.unwrap();
            assert_eq!(rig.dirty_bytes(), 0);
        });
    }
}

#[test]
fn a_batch_gives_the_same_bytes_however_its_slots_lie() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20 {
        let mut dirty = Dirty::new(Slots::anonymous(32 * MIB).unwrap(), 4 * MIB);
        let mut model = vec![0; 4 * MIB as usize];
        for _ in 0..random.u8(1..30) {
            let start = random.usize(..8192) * 512;
            let longest = random.choice([8, 400, 4000]).unwrap();
            let range = start..(start + 512 * random.usize(1..longest)).min(model.len());
            model[range.clone()].fill(random.u8(1..));
            assert!(dirty.slots.reserve(range.len() as u64 / PAGE_BYTES + 2));
            dirty.stage(&Extent { offset: start as u64, data: model[range].to_vec().into() }, dirty::AnswerTime::Early);
        }
        let id = dirty.pick(&dirty::Due { flushed_before: u64::MAX, opened_by: None, is_nearly_full: false }).unwrap();
        dirty.seal(id);
        let mut sent = vec![0; model.len()];
        for extent in dirty.extents(id).0 {
            assert!(extent.data.len() <= MIB as usize && !extent.data.contains(&0));
            sent[relative(&extent.range(), 0)].copy_from_slice(&extent.data);
        }
        assert!(sent == model);
        dirty.commit(id);
    }
}
