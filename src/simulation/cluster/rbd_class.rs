//! The object class `rbd`, as far as an open image, its jobs and the simulated peers use it. `header` has the rest.
//!
//! An object map is kept as one byte for each object, in the data of the map's object.

use bytes::{Buf, Bytes};
use nix::errno::Errno;

use super::header::StoredHeader;
use super::osd::{Head, existing};
use crate::rbd::format::{Encoder, ObjectState, States};
use crate::support::error::{Result, bail};

const WRITTEN: u8 = ObjectState::Written as u8;
const UNCHANGED: u8 = ObjectState::Unchanged as u8;

fn unpack(input: Bytes) -> Result<Vec<u8>> {
    let states = States::decode(input)?;
    Ok((0..states.count()).map(|number| states.get(number).unwrap() as u8).collect())
}

fn call_on_map(map: &mut Vec<u8>, method: &str, mut input: Bytes) -> Result<Encoder> {
    match method {
        "load" => {
            let pack = |four: &[u8]| (0..).zip(four).fold(0, |byte, (index, state)| byte | state << (6 - 2 * index));
            let bits: Vec<u8> = map.chunks(4).map(pack).collect();
            return Ok(Encoder::new().bytes(Encoder::new().u64(map.len() as u64).versioned(1).0).raw(&bits));
        }
        "resize" => {
            let (count, blank) = (input.get_u64_le() as usize, input.get_u8());
            if map.iter().skip(count).any(|state| *state != blank) {
                return Err(Errno::ESTALE.into());
            }
            map.resize(count, blank);
        }
        "update" => {
            let (start, end, new) = (input.get_u64_le() as usize, input.get_u64_le() as usize, input.get_u8());
            let only_if = (input.get_u8() == 1).then(|| input.get_u8());
            let Some(states) = map.get_mut(start..end) else { bail!(Invalid, "past the map's end") };
            states.iter_mut().filter(|state| only_if.is_none_or(|old| old == **state)).for_each(|state| *state = new);
        }
        "save" => *map = unpack(input)?,
        "snap_add" => map.iter_mut().filter(|state| **state == WRITTEN).for_each(|state| *state = UNCHANGED),
        "snap_remove" => {
            let removed = unpack(input)?.into_iter().chain(std::iter::repeat(WRITTEN));
            let changed = map.iter_mut().zip(removed).filter(|(state, old)| (**state, *old) == (UNCHANGED, WRITTEN));
            changed.for_each(|(state, _)| *state = WRITTEN);
        }
        _ => unreachable!("the simulation has no object_map_{method}"),
    }
    Ok(Encoder::new())
}

/// Gives whether the object has changed, which it has even if only a hole was punched in it.
pub fn sparsify(head: &mut Option<Head>, mut input: Bytes) -> Result<bool> {
    let (run_bytes, may_remove) = (input.get_u64_le() as usize, input.get_u8() == 1);
    let (data, zeros) = (&mut existing(head.as_mut())?.data, vec![0; run_bytes]);
    let holes: Vec<bool> = data.chunks(run_bytes).map(|run| zeros.starts_with(run)).collect();
    data.truncate(holes.iter().rposition(|is_hole| !is_hole).map_or(0, |last| (last + 1) * run_bytes));
    Ok(head.take_if(|head| head.data.is_empty() && may_remove).is_some() || holes.contains(&true))
}

pub fn call(head: &mut Option<Head>, method: &str, input: Bytes) -> Result<Bytes> {
    let mut output = Encoder::new();
    match (method, method.strip_prefix("object_map_")) {
        ("create", _) => head.get_or_insert_default().header = Some(StoredHeader::create(input)?),
        ("set_id", _) => existing(head.as_mut())?.data = input.to_vec(),
        ("get_id", _) => output.0 = existing(head.as_ref())?.data.clone(),
        (_, Some(method @ ("resize" | "save"))) => {
            output = call_on_map(&mut head.get_or_insert_default().data, method, input)?
        }
        (_, Some(method)) => output = call_on_map(&mut existing(head.as_mut())?.data, method, input)?,
        _ => output = existing(existing(head.as_mut())?.header.as_mut())?.call(method, input)?,
    }
    Ok(output.0.into())
}
