//! The driver's generic netlink family.

use std::fmt::Display;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use neli::consts::genl::{CtrlAttr, CtrlCmd};
use neli::consts::nl::{GenlId, NlmF};
use neli::consts::socket::NlFamily;
use neli::genl::{AttrTypeBuilder, Genlmsghdr, GenlmsghdrBuilder, Nlattr, NlattrBuilder};
use neli::nl::{NlPayload, NlmsghdrBuilder};
use neli::socket::synchronous::NlSocketHandle;
use neli::types::Buffer;
use neli::utils::Groups;
use neli::{Size, ToBytes};
use nix::errno::Errno;

use super::{BLOCK_BYTES, Device, Setup};
use crate::support::error::{Context, Error, Kind, Result, bail};

const CONNECT: u8 = 1;
const DISCONNECT: u8 = 2;
const RECONFIGURE: u8 = 3;

const INDEX: u16 = 1;
const SIZE_BYTES: u16 = 2;
const BLOCK_SIZE_BYTES: u16 = 3;
const TIMEOUT: u16 = 4;
const SERVER_FLAGS: u16 = 5;
const CLIENT_FLAGS: u16 = 6;
const SOCKETS: u16 = 7;
const DEAD_CONN_TIMEOUT: u16 = 8;
const BACKEND_IDENTIFIER: u16 = 10;
const SOCKET_ITEM: u16 = 1;
const SOCKET_FD: u16 = 1;
const DESTROY_ON_DISCONNECT: u64 = 1;

type Attribute = Nlattr<u16, Buffer>;
type GenlMessage = Genlmsghdr<u8, u16>;

pub(super) struct Netlink {
    socket: NlSocketHandle,
    family: u16,
}

fn broken(error: impl Display) -> Error {
    Error::new(Kind::Io, format_args!("netlink: {error}"))
}

fn attribute(kind: u16, value: impl Size + ToBytes) -> Result<Attribute> {
    let kind = AttrTypeBuilder::default().nla_type(kind).build().map_err(broken)?;
    NlattrBuilder::default().nla_type(kind).nla_payload(value).build().map_err(broken)
}

fn nested(kind: u16, inner: &Attribute) -> Result<Attribute> {
    attribute(kind, Buffer::new())?.nest(inner).map_err(broken)
}

fn timeouts(io: Option<Duration>, reattach: Option<Duration>) -> Result<Vec<Attribute>> {
    let times = [(TIMEOUT, io), (DEAD_CONN_TIMEOUT, reattach)];
    times.into_iter().filter_map(|(kind, time)| Some(attribute(kind, time?.as_secs()))).collect()
}

fn server(socket: &OwnedFd, io: Option<Duration>, reattach: Duration) -> Result<Vec<Attribute>> {
    let mut attributes = timeouts(io, Some(reattach))?;
    attributes.push(nested(SOCKETS, &nested(SOCKET_ITEM, &attribute(SOCKET_FD, socket.as_raw_fd() as u32)?)?)?);
    Ok(attributes)
}

impl Netlink {
    /// `None` if the family is absent: before Linux 4.12, and before 6.4 outside the first network namespace.
    pub fn open() -> Result<Option<Self>> {
        let socket = NlSocketHandle::connect(NlFamily::Generic, None, Groups::empty()).map_err(broken)?;
        let controller = Self { socket, family: GenlId::Ctrl.into() };
        let name = attribute(CtrlAttr::FamilyName.into(), "nbd")?;
        let Some(reply) = controller.call(CtrlCmd::Getfamily.into(), vec![name]).unless(Kind::NotFound)?.flatten()
        else {
            return Ok(None);
        };
        let family = reply.attrs().get_attr_handle().get_attr_payload_as(CtrlAttr::FamilyId.into()).map_err(broken)?;
        Ok(Some(Self { family, ..controller }))
    }

    /// Sends a command, waits for its acknowledgement, and gives the reply if there was one.
    fn call(&self, command: u8, attributes: Vec<Attribute>) -> Result<Option<GenlMessage>> {
        let body = GenlmsghdrBuilder::default().cmd(command).version(1).attrs(attributes.into_iter().collect());
        let message = NlmsghdrBuilder::default()
            .nl_type(self.family)
            .nl_flags(NlmF::REQUEST | NlmF::ACK)
            .nl_payload(NlPayload::<u16, GenlMessage>::Payload(body.build().map_err(broken)?));
        self.socket.send(&message.build().map_err(broken)?).map_err(broken)?;
        let mut reply = None;
        loop {
            for message in self.socket.recv::<u16, GenlMessage>().map_err(broken)?.0 {
                match message.map_err(broken)?.nl_payload() {
                    NlPayload::Payload(body) => reply = Some(body.clone()),
                    NlPayload::Err(error) => return Err(Errno::from_raw(-error.error()).into()),
                    _ => return Ok(reply),
                }
            }
        }
    }

    pub fn connect(&self, setup: &Setup, device: Option<Device>) -> Result<Device> {
        let mut attributes = server(&setup.socket, Some(setup.timeouts.io), setup.timeouts.reattach)?;
        attributes.extend([
            attribute(SIZE_BYTES, setup.size)?,
            attribute(BLOCK_SIZE_BYTES, BLOCK_BYTES)?,
            attribute(SERVER_FLAGS, u64::from(setup.flags))?,
            attribute(BACKEND_IDENTIFIER, setup.cookie)?,
        ]);
        attributes.extend(device.map(|device| attribute(INDEX, device.0)).transpose()?);
        let Some(reply) = self.call(CONNECT, attributes)? else { bail!(Io, "the kernel did not name the device") };
        reply.attrs().get_attr_handle().get_attr_payload_as(INDEX).map(Device).map_err(broken)
    }

    /// Makes a device if there is none, or removes one that is free. The driver has no command for either, but does
    /// both on its way to refusing a connection without sockets.
    pub fn make_or_remove(&self, device: Device, remove: bool) -> Result<()> {
        let attributes = vec![
            attribute(INDEX, device.0)?,
            attribute(SIZE_BYTES, 0u64)?,
            attribute(CLIENT_FLAGS, if remove { DESTROY_ON_DISCONNECT } else { 0 })?,
            attribute(SOCKETS, Buffer::new())?,
        ];
        self.call(CONNECT, attributes).unless(Kind::Invalid).map(drop)
    }

    /// Fails as invalid for a device that is not connected by netlink.
    fn reconfigure(&self, device: Device, mut attributes: Vec<Attribute>) -> Result<()> {
        attributes.push(attribute(INDEX, device.0)?);
        attributes.extend(device.cookie().map(|cookie| attribute(BACKEND_IDENTIFIER, &*cookie)).transpose()?);
        self.call(RECONFIGURE, attributes).map(drop)
    }

    pub fn resume(&self, device: Device, socket: &OwnedFd, io: Option<Duration>, reattach: Duration) -> Result<()> {
        self.reconfigure(device, server(socket, io, reattach)?)
    }

    pub fn set_timeouts(&self, device: Device, io: Duration, reattach: Option<Duration>) -> Result<()> {
        self.reconfigure(device, timeouts(Some(io), reattach)?)
    }

    /// The timeouts take effect once the size has.
    pub fn resize(&self, device: Device, size: u64, io: Option<Duration>, reattach: Option<Duration>) -> Result<()> {
        let mut attributes = timeouts(io, reattach)?;
        attributes.push(attribute(SIZE_BYTES, size)?);
        self.reconfigure(device, attributes)
    }

    pub fn disconnect(&self, device: Device) -> Result<()> {
        self.call(DISCONNECT, vec![attribute(INDEX, device.0)?]).map(drop)
    }
}
