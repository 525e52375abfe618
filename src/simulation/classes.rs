//! One image as the OSDs hold it: its objects with their snapshots, its map, its locks, and the methods that reach them.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::{SECTOR, SECTORS, World};
use crate::rados::{Call, Locker, Step};
use crate::rbd::format::{Decode, Encoder, Features, ObjectState, States};
use crate::support::error::{Result, bail};

pub const HEADER: &str = "rbd_header.id";
const PREFIX: &str = "rbd_data.id";

#[derive(Clone, Default)]
struct Object {
    head: Option<Vec<u8>>,
    /// The newest snapshot that a writer has known of.
    sequence: u64,
    /// The content of the snapshots up to each of these, oldest first.
    clones: Vec<(u64, Option<Vec<u8>>)>,
}

pub struct Image {
    pub features: Features,
    order: u8,
    objects: Vec<Object>,
    map: Vec<u8>,
    /// By object and name. A lock is its holder's id, cookie and tag, in lines.
    pub attributes: BTreeMap<(String, String), Vec<u8>>,
    snapshots: u64,
    /// What those snapshots held that every client had heard of.
    pub frozen: Vec<(u64, Vec<u8>)>,
}

/// The effect of a step, with its data.
pub type Effect = Box<dyn FnOnce(&mut Image, &str, u64) -> Result<()>>;

impl Image {
    pub fn new(features: u64, order: u8) -> Self {
        let count = (SECTORS * SECTOR).div_ceil(1 << order) as usize;
        let (objects, map, features) = (vec![Object::default(); count], vec![0; count], Features(features));
        Self { features, order, objects, map, attributes: BTreeMap::new(), snapshots: 0, frozen: Vec::new() }
    }

    fn number(name: &str) -> Option<usize> {
        usize::from_str_radix(name.strip_prefix(PREFIX)?.strip_prefix('.')?, 16).ok()
    }

    pub fn read(&self, name: &str) -> Option<&[u8]> {
        Self::number(name).map_or(Some(&[]), |number| self.objects[number].head.as_deref())
    }

    pub fn content(&self, snapshot: Option<u64>) -> Vec<u8> {
        let padded = |object: &Object| {
            let clone = object.clones.iter().find(|(last, _)| snapshot.is_some_and(|id| id <= *last));
            let mut data = clone.map_or(&object.head, |(_, data)| data).clone().unwrap_or_default();
            data.resize(1 << self.order, 0);
            data
        };
        self.objects.iter().map(padded).collect::<Vec<_>>().concat()
    }

    pub fn snapshot(&mut self) -> u64 {
        let written = self.map.iter_mut().filter(|state| **state == ObjectState::Written as u8);
        written.for_each(|state| *state = ObjectState::Unchanged as u8);
        self.snapshots += 1;
        self.snapshots
    }

    pub fn check_snapshots(&self) {
        for (id, content) in &self.frozen {
            assert!(self.content(Some(*id)) == *content, "snapshot {id} has changed");
        }
    }

    pub fn locker(&self, object: &str, name: &str) -> Option<Locker> {
        let value = String::from_utf8_lossy(self.attributes.get(&(object.into(), format!("lock.{name}")))?);
        let [id, cookie, tag] = value.split('\n').collect::<Vec<_>>()[..] else { panic!("a lock is damaged") };
        let (client, address) = (format!("client.{id}"), id.into());
        Some(Locker { exclusive: true, tag: tag.into(), client, cookie: cookie.into(), address })
    }

    pub fn break_lock(&mut self, object: &str, name: &str, client: &str, cookie: &str) -> Result<()> {
        if !self.locker(object, name).is_some_and(|locker| locker.client == client && locker.cookie == cookie) {
            bail!(NotFound, "no such locker");
        }
        self.attributes.remove(&(object.into(), format!("lock.{name}")));
        Ok(())
    }

    /// Keeps the object for the snapshots that its writer knows of, and checks that the map has announced the change.
    pub fn prepare(&mut self, name: &str, sequence: u64) -> bool {
        let Some(number) = Self::number(name) else { return false };
        let is_announced = [ObjectState::Written as u8, ObjectState::Pending as u8].contains(&self.map[number]);
        assert!(is_announced || !self.features.has(Features::OBJECT_MAP), "the map hides a change of {name}");
        let object = &mut self.objects[number];
        if sequence > object.sequence {
            object.clones.push((sequence, object.head.clone()));
            object.sequence = sequence;
        }
        true
    }

    pub fn effect(step: &Step) -> Effect {
        fn on_data(change: impl FnOnce(&mut Option<Vec<u8>>) -> Result<()> + 'static) -> Effect {
            Box::new(|image, name, _| {
                Image::number(name).map_or(Ok(()), |number| change(&mut image.objects[number].head))
            })
        }
        let write = |offset: u64, data: Vec<u8>| {
            on_data(move |head| {
                let (head, end) = (head.get_or_insert_default(), offset as usize + data.len());
                head.resize(head.len().max(end), 0);
                head[offset as usize..end].copy_from_slice(&data);
                Ok(())
            })
        };
        let key = |object: &str, name: &std::ffi::CString| (object.to_owned(), name.to_string_lossy().into_owned());
        match *step {
            Step::AssertExists => on_data(|head| if head.is_some() { Ok(()) } else { bail!(NotFound, "absent") }),
            Step::Hint(_) => write(0, Vec::new()),
            Step::Write(offset, data) => write(offset, data.into()),
            Step::WriteZeros(ref range) | Step::Zero(ref range) => {
                write(range.start, vec![0; (range.end - range.start) as usize])
            }
            Step::Truncate(length) => on_data(move |head| {
                head.get_or_insert_default().resize(length as usize, 0);
                Ok(())
            }),
            Step::Remove => on_data(|head| head.take().map_or_else(|| bail!(NotFound, "absent"), |_| Ok(()))),
            Step::SetAttribute(name, value) => {
                let (name, value) = (name.to_owned(), value.to_vec());
                Box::new(move |image, object, _| Ok(_ = image.attributes.insert(key(object, &name), value)))
            }
            Step::RemoveAttribute(name) => {
                let name = name.to_owned();
                Box::new(move |image, object, _| Ok(_ = image.attributes.remove(&key(object, &name))))
            }
            Step::Call(Call { class, method, ref input }) => {
                let call = Call { class, method, input: input.clone() };
                Box::new(|image, object, client| image.call(object, client, call).map(drop))
            }
            Step::CreateNew => unreachable!("the simulation creates no image"),
        }
    }

    pub fn call(&mut self, object: &str, client: u64, Call { class, method, input }: Call) -> Result<Bytes> {
        let (mut input, method, out) = (Bytes::from(input), method.to_str().unwrap(), Encoder::new());
        if class == c"lock" {
            return self.lock_method(object, client, method, input.take_versioned()?).map(|()| Bytes::new());
        }
        let output = match method {
            "get_id" => out.bytes("id"),
            "metadata_list" => out.u32(0),
            "get_size" => out.u8(self.order).u64(SECTORS * SECTOR),
            "get_features" => out.u64(self.features.0).u64(0),
            "get_flags" => out.u64(0),
            "get_snapcontext" => {
                (1..=self.snapshots).rev().fold(out.u64(self.snapshots).u32(self.snapshots as u32), Encoder::u64)
            }
            "parent_overlap_get" | "parent_get" => out.u8(0),
            "get_object_prefix" => out.bytes(PREFIX),
            "get_data_pool" => out.u64(u64::MAX),
            "object_map_load" => {
                let pack =
                    |four: &[u8]| (0..).zip(four).fold(0, |byte, (index, state)| byte | state << (6 - 2 * index));
                let bits: Vec<u8> = self.map.chunks(4).map(pack).collect();
                out.bytes(Encoder::new().u64(self.map.len() as u64).versioned(1).0).raw(&bits)
            }
            "object_map_update" => {
                let (start, end, new) = (input.get_u64_le() as usize, input.get_u64_le() as usize, input.get_u8());
                let only_if = (input.get_u8() == 1).then(|| input.get_u8());
                for number in start..end {
                    if only_if.is_none_or(|state| state == self.map[number]) {
                        self.map[number] = new;
                        assert!(new != 0 || self.objects[number].head.is_none(), "the map hides object {number}");
                    }
                }
                out
            }
            "object_map_save" => {
                World::current().count("maps stored whole");
                let states = States::decode(input)?;
                self.map = (0..states.count()).map(|number| states.get(number).unwrap() as u8).collect();
                assert!(
                    self.map.iter().zip(&self.objects).all(|(state, object)| *state != 0 || object.head.is_none()),
                    "the map hides an object"
                );
                out
            }
            _ => unreachable!("the simulation has no {method}"),
        };
        Ok(output.0.into())
    }

    fn lock_method(&mut self, object: &str, client: u64, method: &str, mut input: Bytes) -> Result<()> {
        let (name, me) = (input.take_string()?, format!("client.{client}"));
        match method {
            "unlock" => return self.break_lock(object, &name, &me, &input.take_string()?),
            "break_lock" => {
                let (_, holder) = (input.get_u8(), input.get_u64_le());
                return self.break_lock(object, &name, &format!("client.{holder}"), &input.take_string()?);
            }
            _ => {}
        }
        let (_, mut cookie, tag) = (input.get_u8(), input.take_string()?, input.take_string()?);
        match (method, self.locker(object, &name).map(|locker| locker.client == me && locker.cookie == cookie)) {
            ("lock", None) => {}
            ("lock", Some(true)) => bail!(Exists, "ours already"),
            ("assert_locked", Some(true)) => return Ok(()),
            ("set_cookie", Some(true)) => cookie = input.take_string()?,
            _ => bail!(Busy, "not ours"),
        }
        self.attributes.insert((object.into(), format!("lock.{name}")), format!("{client}\n{cookie}\n{tag}").into());
        Ok(())
    }
}
