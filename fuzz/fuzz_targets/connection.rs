//! Plays the input as a script of requests on a whole connection, through the server and the cache to a disk in memory.
//! Every reply, and the disk after each flush and at the end, must match a byte model.

#![no_main]

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::{BufMut, BytesMut};
use rados_nbd::internals::*;
use rados_nbd_fuzz::{Memory, SIZE, request, run};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;

/// Reads the replies that are due. Each has whether it must succeed, and its data.
async fn collect(socket: &mut DuplexStream, due: &mut BTreeMap<u64, (bool, Vec<u8>)>) {
    while !due.is_empty() {
        assert_eq!(socket.read_u32().await.unwrap(), 0x6744_6698);
        let (error, cookie) = (socket.read_u32().await.unwrap(), socket.read_u64().await.unwrap());
        let (succeeds, expected) = due.remove(&cookie).expect("a request is answered once");
        assert_eq!(error == 0, succeeds, "request {cookie}");
        let mut data = vec![0; expected.len()];
        socket.read_exact(&mut data).await.unwrap();
        assert!(data == expected, "request {cookie} has read other bytes");
    }
}

async fn client(mut socket: DuplexStream, script: &[u8], disk: &Memory) -> Vec<u8> {
    let mut hello = BytesMut::new();
    hello.put_u32(3);
    hello.put_slice(b"IHAVEOPT\0\0\0\x01\0\0\0\0");
    socket.write_all(&hello).await.unwrap();
    socket.read_exact(&mut [0; 18 + 10]).await.unwrap();

    let (mut model, mut due) = (vec![0; SIZE as usize], BTreeMap::new());
    for (cookie, &[verb, unit, high, low, count, byte]) in (0..200).zip(script.as_chunks().0) {
        let (kind, flags) = (u16::from(verb & 7), u16::from(verb >> 3 & 3));
        let unit = [1, 512, 4096, 61][usize::from(unit & 3)];
        let (offset, length) =
            (u64::from(u16::from_be_bytes([high, low])) * unit % (SIZE + 5000), u64::from(count % 40) * unit);
        let (offset, length) = if kind == FLUSH { (0, 0) } else { (offset / unit * unit, length) };
        if kind == 2 {
            break;
        }
        // Changes take effect in the order of their arrival, but a read or a flush promises nothing of those in flight.
        let stands_alone = [READ, FLUSH].contains(&kind);
        if stands_alone {
            collect(&mut socket, &mut due).await;
        }
        let is_valid = kind != 7
            && (flags < 2 || kind == WRITE_ZEROES)
            && (kind == FLUSH || (length > 0 && offset + length <= SIZE));
        let range = if is_valid { offset as usize..(offset + length) as usize } else { 0..0 };
        let payload: Vec<u8> =
            (0..if kind == WRITE { length } else { 0 }).map(|index| byte ^ (index / 200) as u8).collect();
        match kind {
            WRITE if is_valid => model[range.clone()].copy_from_slice(&payload),
            TRIM | WRITE_ZEROES => model[range.clone()].fill(0),
            _ => {}
        }
        due.insert(cookie, (is_valid, if kind == READ { model[range].to_vec() } else { Vec::new() }));
        socket.write_all(&[request(flags, kind, cookie, offset, length as u32), payload].concat()).await.unwrap();
        if stands_alone {
            collect(&mut socket, &mut due).await;
            assert!(kind != FLUSH || !is_valid || *disk.0.borrow() == model, "a flush has left something out");
        }
    }
    collect(&mut socket, &mut due).await;
    model
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((mode, script)) = data.split_first() else { return };
    run(async {
        let disk = Rc::new(Memory::default());
        let mode = [Mode::Auto, Mode::Auto, Mode::Writethrough, Mode::None][usize::from(mode & 3)];
        let cache = disk.cached(mode, Slots::anonymous(96 << 10).unwrap()).await;
        let (ours, theirs) = tokio::io::duplex(8 << 10);
        let server = async {
            let service = Service::of(ServedDisk::new("disk".into(), cache.clone(), Budget::default()));
            let (ready, budget) = (service.negotiate(theirs).await.unwrap().unwrap(), Budget::default());
            transmit(ready.socket, ready.input, ready.session, &*cache, &budget, std::future::pending(), &|| false)
                .await;
            cache.close().await.unwrap();
        };
        let (model, ()) = tokio::join!(client(ours, script, &disk), server);
        assert!(*disk.0.borrow() == model, "closing has left something out");
    });
});
