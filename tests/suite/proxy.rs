//! A bad link to a server, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::harness::Db;

/// Bytes count for each connection, in both directions.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    StallAfter(usize),
    CutAfter(usize),
    /// Bytes a second.
    Throttle(u64),
}

#[derive(Default)]
pub struct Traffic {
    pub bytes: AtomicUsize,
    /// How often the direction has changed.
    pub turns: AtomicUsize,
}

/// Returns the address of `db` through the link, which takes connections for as long as the traffic is kept.
pub fn relay(db: &Db, fault: Fault) -> (String, Arc<Traffic>) {
    let (listener, traffic) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Traffic>::default());
    let address =
        db.address.replace(&format!(":{}/", db.port()), &format!(":{}/", listener.local_addr().unwrap().port()));
    let (target, watched) = (format!("127.0.0.1:{}", db.port()), Arc::downgrade(&traffic));
    listener.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        while let Some(traffic) = watched.upgrade() {
            match listener.accept().and_then(|(client, _)| Ok((client, TcpStream::connect(&target)?))) {
                Ok((client, server)) => _ = std::thread::spawn(move || carry(&client, &server, fault, &traffic)),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    });
    (address, traffic)
}

fn carry(client: &TcpStream, server: &TcpStream, fault: Fault, traffic: &Traffic) {
    let carried = AtomicUsize::new(0);
    let pump = |mut from: &TcpStream, mut to: &TcpStream, direction: usize| {
        let (mut buffer, _) = (vec![0; 1 << 14], to.set_nodelay(true));
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = traffic.turns.fetch_update(SeqCst, SeqCst, |turns| (turns % 2 == direction).then_some(turns + 1));
            traffic.bytes.fetch_add(length, SeqCst);
            match (fault, carried.fetch_add(length, SeqCst) + length) {
                (Fault::StallAfter(limit), total) if total > limit => continue,
                (Fault::CutAfter(limit), total) if total > limit => break,
                (Fault::Throttle(rate), _) => {
                    std::thread::sleep(Duration::from_micros(length as u64 * 1_000_000 / rate))
                }
                _ => {}
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pump(client, server, 0));
        pump(server, client, 1);
    });
}
