//! Reads the input as a dead worker's file of dirty pages. What passes its checks must give writes that do not overlap.

#![no_main]

use std::io::Write;

use rados_nbd::internals::DirtyFileReader;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut file = rados_nbd_fuzz::memory_file();
    file.write_all(data).unwrap();
    let Ok(leftovers) = DirtyFileReader::open(file) else { return };
    let (verified, bytes) = (leftovers.verify(), leftovers.bytes());
    let writes = leftovers.into_writes().collect::<Result<Vec<_>, _>>();
    assert_eq!(verified.is_ok(), writes.is_ok());
    if let Ok(groups) = writes {
        let ranges: Vec<_> = groups.iter().flatten().map(|extent| extent.range()).collect();
        assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
        assert!(ranges.iter().all(|range| !range.is_empty() && (range.start | range.end) % 512 == 0));
        assert_eq!(ranges.iter().map(|range| range.end - range.start).sum::<u64>(), bytes);
    }
});
