//! A short form of a commit log, so that a fuzzer need guess neither its checksums nor its padding.
//!
//! Each block of the file is a byte that says whether to mend its checksums, a byte with a length, and that much data.
//! Zeros follow.

use std::ops::Range;

use twox_hash::XxHash3_64;

const BLOCK_BYTES: usize = 4096;
const BLOCKS_MAX: usize = 12;
const ID: Range<usize> = 16..32;

fn field(data: &[u8], offset: usize) -> usize {
    u64::from_le_bytes(data[offset..][..8].try_into().unwrap()) as usize
}

fn put_checksum(data: &mut [u8], offset: usize, prefix: &[u8], of: Range<usize>) {
    if let Some(covered) = data.get(of).filter(|_| offset <= data.len() - 8) {
        let checksum = XxHash3_64::oneshot(&[prefix, covered].concat());
        data[offset..][..8].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// The file that `input` stands for.
pub fn expand(mut input: &[u8]) -> Vec<u8> {
    let (mut file, mut to_mend) = (Vec::new(), Vec::new());
    while let [mends, length, rest @ ..] = input
        && file.len() < BLOCKS_MAX * BLOCK_BYTES
    {
        let (start, (data, rest)) = (file.len(), rest.split_at(rest.len().min((*length).into())));
        to_mend.extend((*mends != 0).then_some(start));
        file.extend(data);
        file.resize(start + BLOCK_BYTES, 0);
        input = rest;
    }
    // A frame may cover later blocks.
    for start in to_mend.into_iter().rev() {
        let (id, data) = (file[ID].to_vec(), &mut file[start..]);
        if start == 0 {
            let (bytes, end) = (data.len() as u64, field(data, 56).saturating_add(64));
            data[48..56].copy_from_slice(&bytes.to_le_bytes());
            put_checksum(data, end, &[], 0..end);
        } else {
            put_checksum(data, 48, &[], 64..field(data, 40).saturating_add(64));
            put_checksum(data, 56, &id, 0..56);
        }
    }
    file
}

/// The input for a file whose blocks are nearly empty.
pub fn shorten(file: &[u8]) -> Vec<u8> {
    let short = |block: &[u8]| {
        let length = block.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        [&[(length > 0).into(), length.try_into().unwrap()], &block[..length]].concat()
    };
    file.chunks(BLOCK_BYTES).flat_map(short).collect()
}
