use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::*;
use crate::bootstrap::exchange::PEER_INFO_BYTES;

#[test]
fn no_reply_makes_the_client_panic_or_wait() {
    let sample =
        format!("cmd=get_result rc=0 msg=success value={}\n", hex(&[0xab; PEER_INFO_BYTES]));
    let parse = |bytes: &[u8]| {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).and_then(|()| theirs.shutdown(std::net::Shutdown::Write)).unwrap();
        let reply =
            PmiClient::new(ours.as_fd(), Duration::MAX, (0, 1)).request("get", "get_result");
        reply.is_ok_and(|reply| {
            field(&reply, "value").and_then(|value| unhex(value.as_bytes())).is_some()
        })
    };
    assert!(crate::types::fuzz(&[sample.into()], parse) > 5000);
}

/// A launcher's table of names, and how many look-ups it has served.
type Names = Mutex<(HashMap<String, String>, usize)>;

fn serve_names(socket: &UnixStream, names: &Names) {
    for line in BufReader::new(socket).lines().map_while(Result::ok) {
        let (name, (table, lookups)) =
            (field(&line, "service").unwrap_or_default(), &mut *lock(names));
        let reply = match field(&line, "cmd") {
            Some("publish_name") => {
                table.insert(name.to_owned(), field(&line, "port").unwrap().to_owned());
                "cmd=publish_result rc=0\n".to_owned()
            }
            Some("lookup_name") => {
                *lookups += 1;
                let port = table.get(name).map_or("rc=1".to_owned(), |port| format!("port={port}"));
                format!("cmd=lookup_result {port}\n")
            }
            _ => continue,
        };
        (&mut &*socket).write_all(reply.as_bytes()).unwrap();
    }
}

#[test]
fn one_rank_looks_up_who_is_absent_and_tells_the_others() {
    const SIZE: usize = 200;
    let present = (0..SIZE).filter(|rank| ![0, 1, 2, 77].contains(rank));
    let names: Names =
        Mutex::new((present.map(|rank| (format!("s-{rank}"), "here".into())).collect(), 0));
    for (rank, lookups) in [(5, 1 + SIZE), (6, 2), (199, 2)] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| serve_names(&theirs, &names));
            let mut client = PmiClient::new(ours.as_fd(), Duration::MAX, (rank, SIZE));
            let absent = client.absent("s", "report", Duration::from_millis(10));
            ours.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(absent.unwrap(), [0, 1, 2, 77]);
        });
        assert_eq!(std::mem::take(&mut lock(&names).1), lookups);
    }
}

#[test]
fn a_late_reply_about_a_name_is_skipped() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut client = PmiClient::new(ours.as_fd(), Duration::MAX, (0, 2));
    client.time_to_look_up = Duration::from_millis(1);
    assert_eq!(client.look_up("s-1"), None);
    theirs
        .write_all(b"cmd=lookup_result port=here\ncmd=barrier_out\ncmd=get_result value=7\n")
        .unwrap();
    client.barrier("s").unwrap();
    assert_eq!(field(&client.request("get", "get_result").unwrap(), "value"), Some("7"));
}
