use std::io::Write;
use std::net::TcpStream;
use std::net::{Shutdown, TcpListener};

use super::handler::{Endpoint, new_endpoint};
use super::messages::Control;
use crate::os::ParentOnly;
use crate::transport::PeerStatus;
use crate::transport::mux::{Connection, Flow, StreamId, StreamKind, frame_header};
use crate::transport::shm::SharedMemory;
use crate::transport::tcp::{Network, Peer};
use crate::types::encode;

/// Feeds `bytes` to a connection with the context 5 open. Returns what arrives on its stream for
/// messages, and whether the connection has taken all of it for proper frames.
fn feed(endpoint: &Endpoint, listener: &TcpListener, bytes: &[u8]) -> (Vec<u8>, bool) {
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (stream, _) = listener.accept().unwrap();
    stream.set_nonblocking(true).unwrap();
    // No lingering, so that a long run does not use up the ports.
    rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO)).unwrap();
    sender.write_all(bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap();

    let mut connection = Connection::new(
        1,
        endpoint.shm.clone(),
        endpoint.network.clone(),
        endpoint.handler.clone(),
    );
    connection.connect(ParentOnly::new(stream), 0);
    while matches!(connection.status(), PeerStatus::Active) && !connection.is_broken() {
        connection.drain();
    }
    let mut received = vec![0; 1000];
    let len = connection.receive(StreamId::new(5, StreamKind::Messages), &mut received).unwrap();
    received.truncate(len);
    (received, matches!(connection.status(), PeerStatus::Dead))
}

#[test]
fn frames_are_sorted_into_streams_and_no_bytes_make_a_connection_panic() {
    let peers = (0..2).map(|host| Peer { host, addresses: Vec::new(), preferred: 0 }).collect();
    let network = Network::new(
        peers,
        false,
        [0; 32],
        0,
        crate::transport::tcp::Striping { connections: 1, is_over_interfaces: false },
    )
    .unwrap();
    let endpoint = new_endpoint(SharedMemory::alone(0, 0).unwrap(), Some(network));
    endpoint.handler.shared.open(5);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();

    let frame = |key, body: &[u8]| {
        [&frame_header(key, body.len(), Flow::new(&key).grant(2 << 20))[..], body].concat()
    };
    let ask = Control::Ask {
        question: 1,
        about: 0,
        key: "dp".into(),
        freshness: std::time::Duration::ZERO,
    };
    let long = [&(encode(&ask).len() as u32).to_le_bytes()[..], &encode(&ask)].concat();
    let stream = [
        frame(StreamId::new(5, StreamKind::Messages), b"lean"),
        frame(StreamId::new(6, StreamKind::Messages), b"for a closed context"),
        frame(StreamId::CONTROL, &encode(&ask)),
        frame(StreamId::LONG_CONTROL, &long[..3]),
        frame(StreamId::LONG_CONTROL, &long[3..]),
        frame(StreamId::new(5, StreamKind::Collectives), b"for another stream"),
        frame(StreamId::new(5, StreamKind::Messages), b"comm"),
    ];
    assert_eq!(feed(&endpoint, &listener, &stream.concat()), (b"leancomm".to_vec(), true));

    for (key, bytes) in [
        (StreamId::new(5, StreamKind::Messages), (64 << 10) + 1),
        (StreamId::CONTROL, u32::MAX as usize),
    ] {
        assert_eq!(
            feed(&endpoint, &listener, &frame_header(key, bytes, Flow::new(&key).grant(2 << 20))),
            (Vec::new(), false)
        );
    }
    assert!(
        crate::types::fuzz(&[stream.concat()], |bytes| feed(&endpoint, &listener, bytes).1) > 1000
    );
}
