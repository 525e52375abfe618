//! The object class `lock`, for exclusive locks. As in Ceph, a lock is one extended attribute of its object.

use bytes::{Buf, Bytes};

use super::osd::{Head, existing};
use crate::rados::Locker;
use crate::rbd::format::Decode;
use crate::support::error::{Result, bail};

/// The attribute has the holder's id, cookie and tag, in lines.
pub fn locker(head: &Head, name: &str) -> Option<Locker> {
    let value = String::from_utf8_lossy(head.attributes.get(&format!("lock.{name}"))?);
    let [id, cookie, tag] = value.split('\n').collect::<Vec<_>>()[..] else { panic!("a lock is damaged") };
    let (client, address) = (format!("client.{id}"), id.into());
    Some(Locker { exclusive: true, tag: tag.into(), client, cookie: cookie.into(), address })
}

pub fn call(head: &mut Option<Head>, client: u64, method: &str, mut input: Bytes) -> Result<()> {
    let head = if method == "lock" { head.get_or_insert_default() } else { existing(head.as_mut())? };
    let mut input = input.take_versioned()?;
    let name = input.take_string()?;
    let (attribute, found) = (format!("lock.{name}"), locker(head, &name));
    let is_held_by = |client: u64, cookie: &str| {
        found.as_ref().map(|locker| locker.address == client.to_string() && locker.cookie == cookie)
    };
    if let "unlock" | "break_lock" = method {
        let holder = if method == "unlock" { client } else { (input.get_u8(), input.get_u64_le()).1 };
        if is_held_by(holder, &input.take_string()?) != Some(true) {
            bail!(NotFound, "no such locker");
        }
        head.attributes.remove(&attribute);
        return Ok(());
    }
    let (_exclusive, mut cookie, tag) = (input.get_u8(), input.take_string()?, input.take_string()?);
    match (method, is_held_by(client, &cookie)) {
        ("lock", None) => {}
        ("lock", Some(true)) => bail!(Exists, "ours already"),
        ("assert_locked", Some(true)) => return Ok(()),
        ("set_cookie", Some(true)) => cookie = input.take_string()?,
        _ => bail!(Busy, "not ours"),
    }
    head.attributes.insert(attribute, format!("{client}\n{cookie}\n{tag}").into());
    Ok(())
}
