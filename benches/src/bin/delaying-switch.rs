//! An Ethernet switch that holds each frame for the given milliseconds, for `benches/on-links`.
//!
//! A frame for 02:00:00:00:C:H leaves by the interface `portC-H`. TCP sees the delay, which it would
//! not through a proxy.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, eth, sockopt};

/// With this header in front, frames keep their offloads for segments and checksums.
const VIRTIO_HEADER_BYTES: usize = 10;

/// The constants of `linux/if_packet.h`.
const PACKET_VNET_HDR: i32 = 15;
const PACKET_IGNORE_OUTGOING: i32 = 23;

fn open() -> Result<OwnedFd> {
    let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::IP))?;
    for option in [PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING] {
        let on = std::ptr::from_ref(&1i32).cast();
        // SAFETY: it reads one integer.
        let code = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, on, 4) };
        ensure!(code == 0, std::io::Error::last_os_error());
    }
    sockopt::set_socket_recv_buffer_size_force(&socket, 1 << 28)?;
    sockopt::set_socket_send_buffer_size_force(&socket, 1 << 28)?;
    Ok(socket)
}

fn port(card: u8, host: u8) -> libc::sockaddr_ll {
    let name = CString::new(format!("port{card}-{host}")).expect("it has no NUL");
    // SAFETY: all zeros are a valid address, and the name is a C string.
    unsafe {
        let sll_ifindex = libc::if_nametoindex(name.as_ptr()) as i32;
        let (sll_family, sll_protocol) = (libc::AF_PACKET as u16, (libc::ETH_P_IP as u16).to_be());
        libc::sockaddr_ll { sll_family, sll_protocol, sll_ifindex, ..std::mem::zeroed() }
    }
}

fn main() -> Result<()> {
    let millis = std::env::args().nth(1).context("usage: delaying-switch MILLISECONDS")?;
    let (delay, socket) = (Duration::from_millis(millis.parse()?), open()?);
    let ((held, due), out) = (mpsc::channel::<(Instant, Vec<u8>)>(), socket.try_clone()?);
    std::thread::spawn(move || {
        let mut ports = HashMap::new();
        for (time, frame) in due {
            std::thread::sleep(time.saturating_duration_since(Instant::now()));
            let (card, host) = (frame[VIRTIO_HEADER_BYTES + 4], frame[VIRTIO_HEADER_BYTES + 5]);
            let to = ports.entry((card, host)).or_insert_with(|| port(card, host));
            let (size, to) = (size_of_val(to) as u32, std::ptr::from_ref(to).cast());
            // SAFETY: it reads the frame and the address. A full queue drops the frame.
            unsafe {
                libc::sendto(out.as_raw_fd(), frame.as_ptr().cast(), frame.len(), 0, to, size)
            };
        }
    });
    let mut buffer = vec![0; 1 << 17];
    loop {
        let (len, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        held.send((Instant::now() + delay, buffer[..len].to_vec()))?;
    }
}
