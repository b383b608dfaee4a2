//! A proxy that does one wrong thing to one message on its way to a consumer.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use leveret::message::frame;
use leveret::protocol::amqp091::codec::method::{
    BasicAck, BasicDeliver, BasicNack, ConnectionBlocked, ConnectionUnblocked, TxCommitOk,
};
use leveret::protocol::amqp091::codec::{Encode, Method, MethodId};

#[derive(Clone, Copy)]
pub enum Fault {
    None,
    Drop,
    Repeat,
    /// It changes places with the next.
    Swap,
    /// A bit of this byte of its body is flipped.
    Flip(usize),
    /// It and all behind it wait.
    Stall(Duration),
    HangUp,
    /// The publisher is told that it is blocked, with its first confirm.
    Block(Duration),
    /// The publisher is hung up on in place of its first confirm.
    HangUpOnPublisher,
    /// The publisher's first confirm becomes a nack.
    Nack,
    /// These frames go before it.
    Insert(fn(&mut Vec<u8>)),
}

/// Gives the proxy's port. Messages are counted from 0, and must fit one body frame.
pub fn start(server_port: u16, fault: Fault, victim: usize) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Both)));
            thread::spawn(move || {
                tamper(&server, &client, fault, victim).and(client.shutdown(Shutdown::Both))
            });
        }
    });
    port
}

fn tamper(from: &TcpStream, mut to: &TcpStream, fault: Fault, victim: usize) -> io::Result<()> {
    let mut from = BufReader::new(from);

    let (mut count, mut held) = (0, Vec::new());
    loop {
        let mut message = read_frame(&mut from)?;
        let id = MethodId::split(&message[frame::HEAD_BYTES..]).ok().map(|(id, _)| id);
        let id = id.filter(|_| message[0] == frame::METHOD);
        if id != Some(BasicDeliver::ID) {
            if let (Fault::Block(pause), Some(BasicAck::ID), 0) = (fault, id, count) {
                ConnectionBlocked { reason: b"low on memory" }.encode(0, &mut held);
                to.write_all(&[std::mem::take(&mut held), std::mem::take(&mut message)].concat())?;
                thread::sleep(pause);
                ConnectionUnblocked {}.encode(0, &mut message);
                count += 1;
            }
            match (fault, id, count) {
                (Fault::HangUpOnPublisher, Some(BasicAck::ID | TxCommitOk::ID), _) => return Ok(()),
                (Fault::Nack, Some(BasicAck::ID), 0) => (message, count) = (as_nack(&message), 1),
                _ => {}
            }
            to.write_all(&message)?;
            continue;
        }
        message.extend(read_frame(&mut from)?);
        let body_at = message.len() + frame::HEAD_BYTES;
        message.extend(read_frame(&mut from)?);
        match if count == victim { fault } else { Fault::None } {
            Fault::None | Fault::Block(_) | Fault::HangUpOnPublisher | Fault::Nack => {
                message.append(&mut held)
            }
            Fault::Drop => message.clear(),
            Fault::Repeat => message.extend_from_within(..),
            Fault::Swap => held.append(&mut message),
            Fault::Flip(byte) => message[body_at + byte] ^= 4,
            Fault::Stall(pause) => thread::sleep(pause),
            Fault::HangUp => return Ok(()),
            Fault::Insert(write) => {
                write(&mut held);
                message.splice(..0, held.drain(..));
            }
        }
        to.write_all(&message)?;
        count += 1;
    }
}

fn as_nack(ack: &[u8]) -> Vec<u8> {
    let frame = frame::Frame::parse(ack, usize::MAX).unwrap().unwrap();
    let Ok(Method::BasicAck(BasicAck { delivery_tag, multiple })) = Method::decode(frame.payload)
    else {
        panic!("it is no ack")
    };
    let mut nack = Vec::new();
    BasicNack { delivery_tag, multiple, requeue: false }.encode(frame.channel, &mut nack);
    nack
}

fn read_frame(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; frame::HEAD_BYTES];
    from.read_exact(&mut frame)?;
    let size = u32::from_be_bytes(frame[3..].try_into().unwrap()) as usize;
    frame.resize(size + frame::OVERHEAD_BYTES, 0);
    from.read_exact(&mut frame[frame::HEAD_BYTES..])?;
    Ok(frame)
}
