//! The object class `journal`. It never drops a tag, since only the newest is ever used.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use nix::errno::Errno;

use super::osd::{Head, existing};
use crate::rbd::format::{Decode, Encoder};
use crate::support::error::{Result, bail};

#[derive(Clone, Default)]
pub struct StoredClient {
    data: Bytes,
    /// An object, a tag and an entry for each column, newest first.
    pub position: Vec<[u64; 3]>,
    pub is_disconnected: bool,
}

impl StoredClient {
    fn encode(&self, id: &[u8]) -> Vec<u8> {
        let position = Encoder::new().list(&self.position, |out, fields| {
            out.raw(&fields.iter().copied().fold(Encoder::new(), Encoder::u64).versioned(1).0)
        });
        let client = Encoder::new().bytes(id).bytes(&self.data).raw(&position.versioned(1).0);
        client.u8(self.is_disconnected.into()).versioned(1).0
    }
}

#[derive(Clone, Default)]
pub struct StoredJournal {
    order: u8,
    pub width: u8,
    pool: u64,
    pub minimum_set: u64,
    pub active_set: u64,
    /// The class and the data of each.
    pub tags: Vec<(u64, Bytes)>,
    pub clients: BTreeMap<Bytes, StoredClient>,
}

impl StoredJournal {
    fn client(&mut self, input: &mut Bytes) -> Result<&mut StoredClient> {
        existing(self.clients.get_mut(&input.take_bytes()?))
    }

    fn move_sets(&mut self, minimum: u64, active: u64) -> Result<()> {
        if minimum > active {
            bail!(Invalid, "the active set would be below the minimum");
        }
        if minimum < self.minimum_set || active < self.active_set {
            return Err(Errno::ESTALE.into());
        }
        (self.minimum_set, self.active_set) = (minimum, active);
        Ok(())
    }

    fn create_tag(&mut self, tag: u64, class: u64, data: Bytes) -> Result<()> {
        let next_class = self.tags.iter().map(|(class, _)| class + 1).max().unwrap_or(0);
        match class {
            _ if tag < self.tags.len() as u64 => bail!(Exists, "the tag exists"),
            _ if tag > self.tags.len() as u64 => return Err(Errno::ESTALE.into()),
            u64::MAX => self.tags.push((next_class, data)),
            _ if class >= next_class => bail!(Invalid, "no such class"),
            _ => self.tags.push((class, data)),
        }
        Ok(())
    }

    fn list_tags(&mut self, mut input: Bytes) -> Result<Encoder> {
        let (after, most, _client) = (input.get_u64_le(), input.get_u64_le(), self.client(&mut input)?);
        let wanted = (input.get_u8() == 1).then(|| input.get_u64_le());
        let tags = (0..).zip(&self.tags).skip(if after == 0 { 0 } else { after as usize + 1 });
        let tags = tags.filter(|(_, (class, _))| wanted.is_none_or(|wanted| wanted == *class)).take(most as usize);
        Ok(Encoder::new().list(&Vec::from_iter(tags), |out, (tag, (class, data))| {
            out.raw(&Encoder::new().u64(*tag).u64(*class).bytes(data).versioned(1).0)
        }))
    }

    fn call(&mut self, method: &str, mut input: Bytes) -> Result<Encoder> {
        let out = Encoder::new();
        match method {
            "get_order" => return Ok(out.u8(self.order)),
            "get_splay_width" => return Ok(out.u8(self.width)),
            "get_pool_id" => return Ok(out.u64(self.pool)),
            "get_minimum_set" => return Ok(out.u64(self.minimum_set)),
            "get_active_set" => return Ok(out.u64(self.active_set)),
            "get_next_tag_tid" => return Ok(out.u64(self.tags.len() as u64)),
            "get_client" => return Ok(Encoder(self.client(&mut input.clone())?.encode(&input.take_bytes()?))),
            "client_list" => {
                let (after, most) = (input.take_bytes()?, input.get_u64_le() as usize);
                let clients = self.clients.iter().filter(|(id, _)| after.is_empty() || **id > after).take(most);
                return Ok(out.list(&Vec::from_iter(clients), |out, (id, client)| out.raw(&client.encode(id))));
            }
            "tag_list" => return self.list_tags(input),
            "set_minimum_set" => self.move_sets(input.get_u64_le(), self.active_set)?,
            "set_active_set" => self.move_sets(self.minimum_set, input.get_u64_le())?,
            "tag_create" => self.create_tag(input.get_u64_le(), input.get_u64_le(), input.take_bytes()?)?,
            "client_register" => {
                let (id, data) = (input.take_bytes()?, input.take_bytes()?);
                if self.clients.contains_key(&id) {
                    bail!(Exists, "the client is registered");
                }
                self.clients.insert(id, StoredClient { data, ..StoredClient::default() });
            }
            "client_unregister" => drop(existing(self.clients.remove(&input.take_bytes()?))?),
            "client_update_state" => {
                let client = self.client(&mut input)?;
                client.is_disconnected = input.get_u8() == 1;
            }
            "client_commit" => {
                let (width, client) = (self.width, self.client(&mut input)?);
                let fields = |mut fields: Bytes| [(); 3].map(|()| fields.get_u64_le());
                let position = input.take_versioned()?.take_list(|list| list.take_versioned().map(fields))?;
                if position.len() > width.into() {
                    bail!(Invalid, "the position has too many objects");
                }
                client.position = position;
            }
            _ => unreachable!("the simulated journal has no {method}"),
        }
        Ok(out)
    }
}

pub fn call(head: &mut Option<Head>, method: &str, mut input: Bytes) -> Result<Bytes> {
    if method != "create" {
        return Ok(existing(existing(head.as_mut())?.journal.as_mut())?.call(method, input)?.0.into());
    }
    let (order, width, pool) = (input.get_u8(), input.get_u8(), input.get_u64_le());
    match &mut head.get_or_insert_default().journal {
        Some(_) => bail!(Exists, "the journal exists"),
        none => *none = Some(StoredJournal { order, width, pool, ..StoredJournal::default() }),
    }
    Ok(Bytes::new())
}
