//! [`Connection`]: passing frames and commands to the handshake and the channels, and closing.

use super::channel::Channel;
use super::channels::Channels;
use super::handshake::{Handshake, Parts, Progress};
use super::heartbeat::{Heartbeat, Liveness};
use super::input::{Fault, Parsed, Unparsed, unexpected_frame};
use super::lifecycle::{Lifecycle, State};
use super::output::{Awaited, Scratch, Socket, Stall};
use super::shared::{LowWindow, Shared};
use super::{log, report};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, SessionAddr, ShardId};
use crate::base::memory::Use;
use crate::base::peer::Peer;
use crate::command::batcher::Input;
use crate::command::outbox::window_bytes;
use crate::command::{DirectReplyAddr, Publisher, ToSession};
use crate::message::Batch;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, MethodId, PROTOCOL_HEADER, ReplyCode};
use crate::session::{Client, Context, Holdings, OpenRequest, Pause, Session, client_events};
use crate::stats::{ConnectionReport, Event, ShardReport, SocketBytes};

pub struct Connection {
    lifecycle: Lifecycle,
    handshake: Handshake,
    shared: Shared,
    channels: Channels,
    heartbeat: Heartbeat,
    unparsed: Unparsed,
    stall: Stall,
    pause: Option<Pause>,
    /// Whether the disk or its vhost's quota holds it up. Its client has been told, if it understands that.
    is_blocked: bool,
}

fn parts(Shared { peer, negotiated, client, output, .. }: &mut Shared) -> Parts<'_> {
    Parts { peer, negotiated, client, output }
}

fn expected_open() -> Exception {
    ReplyCode::ChannelError.because("expected 'channel.open'")
}

/// Input.
impl Connection {
    pub fn new(addr: ConnectionAddr, peer: Peer) -> Self {
        let (lifecycle, handshake, channels, heartbeat, unparsed, stall) = Default::default();
        let shared = Shared::new(addr, peer);
        Self {
            lifecycle,
            handshake,
            shared,
            channels,
            heartbeat,
            unparsed,
            stall,
            pause: None,
            is_blocked: false,
        }
    }

    /// What the next input must begin with.
    pub fn unparsed(&self) -> &[u8] {
        self.unparsed.bytes()
    }

    /// Why it has stopped parsing, other than for want of bytes.
    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    pub fn wants_input(&self) -> bool {
        self.pause.is_none() && !self.lifecycle.is_over()
    }

    /// Acts on [`Connection::unparsed`] and the bytes that followed it, given as one.
    pub fn receive(&mut self, input: &Input, cx: &mut Context) {
        self.heartbeat.note_received();
        let consumed = self.parse(input, cx);
        self.unparsed.keep_copy(&input.bytes[consumed..]);
    }

    /// Goes on parsing, if what it paused for has happened.
    pub fn resume(&mut self, cx: &mut Context) {
        if self.pause.is_some() {
            let input = self.unparsed.take();
            let consumed = self.parse(&input, cx);
            self.unparsed.put_back(input, consumed);
        }
    }

    /// Returns how many bytes it has consumed.
    fn parse(&mut self, input: &Input, cx: &mut Context) -> usize {
        self.pause = None;
        let mut at = 0;
        while at < input.bytes.len() && self.pause.is_none() {
            match self.parse_next(input, at, cx) {
                Parsed::Consumed(bytes) => at += bytes,
                Parsed::NeedMore => break,
                Parsed::Paused(pause) => self.pause = Some(pause),
            }
        }
        at
    }

    fn parse_next(&mut self, input: &Input, at: usize, cx: &mut Context) -> Parsed {
        let (rest, client) = (&input.bytes[at..], &self.shared.client);
        match self.lifecycle.state() {
            State::AwaitingHangUp | State::Flushing | State::Dead => {
                return Parsed::Consumed(rest.len());
            }
            _ if client.is_opening() || client.is_migrating() => {
                return Parsed::Paused(Pause::Reply);
            }
            State::Handshaking if self.handshake.is_delayed() => {
                return Parsed::Paused(Pause::Reply);
            }
            State::Handshaking if self.handshake.awaits_header() => {
                return self.receive_header(rest, cx);
            }
            _ => {}
        }
        match Frame::parse(rest, self.shared.negotiated.frame_max) {
            Ok(None) => Parsed::NeedMore,
            // After a fault all frames are discarded, so it does not matter how many were acted on.
            Ok(Some(frame)) => self.receive_frame(frame, input, at, cx).unwrap_or_else(|fault| {
                self.fail(fault, cx);
                Parsed::Consumed(frame.wire_bytes())
            }),
            // Where the next frame begins is unknown, so `connection.close-ok` could not be found.
            Err(cause) => {
                self.fail(cause.into(), cx);
                if !self.lifecycle.is_over() {
                    self.lifecycle.await_hang_up_briefly();
                }
                Parsed::Consumed(rest.len())
            }
        }
    }

    fn receive_header(&mut self, bytes: &[u8], cx: &mut Context) -> Parsed {
        let Some(header) = bytes.first_chunk() else { return Parsed::NeedMore };
        if self.handshake.receive_header(header, parts(&mut self.shared), cx) == Progress::Refused {
            log::foreign_header(&self.shared, header);
            self.lifecycle.enter(State::Flushing);
        }
        Parsed::Consumed(PROTOCOL_HEADER.len())
    }

    /// Acts on the frame at `at`. A channel also takes those of its own that follow.
    fn receive_frame(
        &mut self,
        frame: Frame,
        input: &Input,
        at: usize,
        cx: &mut Context,
    ) -> Result<Parsed, Fault> {
        if self.lifecycle.is_open() {
            if self.shared.is_behind_in_reading()
                && (frame.kind, frame.channel) != (frame::HEARTBEAT, 0)
            {
                return Ok(Parsed::Paused(Pause::Output));
            }
            if let Some(channel) = self.channels.get_mut(frame.channel) {
                let parsed = channel.receive(frame, input, at, &mut self.shared, cx);
                if channel.is_closed() {
                    self.channels.remove(frame.channel);
                }
                return parsed;
            }
            if (frame.kind, frame.channel) == (frame::METHOD, 0)
                && self.sessions().any(Session::is_busy)
            {
                return Ok(Parsed::Paused(Pause::Reply));
            }
        }
        let is_ending = matches!(self.lifecycle.state(), State::Releasing | State::AwaitingCloseOk);
        match frame.kind {
            frame::METHOD if frame.channel == 0 || !is_ending => {
                let (cause, _) = MethodId::split(frame.payload)?;
                if matches!(cause, ConnectionStartOk::ID | ConnectionOpen::ID | ChannelOpen::ID)
                    && let Err(pause) = client_events::admit(cx)
                {
                    return Ok(Parsed::Paused(pause));
                }
                let outcome =
                    self.receive_method(Method::decode(frame.payload)?, frame.channel, cx);
                outcome.map_err(|exception| Fault { exception, cause })?;
            }
            _ if is_ending => {}
            frame::HEARTBEAT if frame.channel == 0 => {}
            frame::HEADER | frame::BODY if self.channels.has_just_closed(frame.channel) => {}
            frame::HEADER | frame::BODY if frame.channel != 0 => return Err(expected_open().into()),
            _ => return Err(unexpected_frame(frame).into()),
        }
        Ok(Parsed::Consumed(frame.wire_bytes()))
    }

    /// A method that is for no open channel.
    fn receive_method(
        &mut self,
        method: Method,
        number: u16,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let output = &mut self.shared.output;
        match (self.lifecycle.state(), method, number) {
            (State::AwaitingCloseOk, Method::ConnectionClose(_), _) => {
                output.method(0, &ConnectionCloseOk {});
                self.lifecycle.enter(State::Flushing);
            }
            (State::AwaitingCloseOk, Method::ConnectionCloseOk(_), _) => {
                self.lifecycle.enter(State::Flushing)
            }
            (State::AwaitingCloseOk | State::Releasing, ..) => {}
            (_, Method::ConnectionClose(close), 0) => {
                log::closed_by_client(&self.shared, &close);
                self.release(cx);
                self.lifecycle.enter(State::Releasing);
                self.finish_release();
            }
            (State::Handshaking, ..) => {
                let progress =
                    self.handshake.receive(method, number, parts(&mut self.shared), cx)?;
                self.follow_handshake(progress, cx);
            }
            // A password is checked once, at login. RabbitMQ's own user store ignores this too.
            (_, Method::ConnectionUpdateSecret(_), 0) => {
                output.method(0, &ConnectionUpdateSecretOk {})
            }
            (_, Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_), 0) => {}
            (.., 0) => {
                let reason =
                    format!("unexpected method {} in connection state running", method.name());
                return Err(ReplyCode::ChannelError.because(reason));
            }
            (_, Method::ChannelOpen(_), _) => self.request_channel(number, cx)?,
            // The end of two closes that crossed.
            (_, Method::ChannelCloseOk(_), _) => {}
            _ if !self.channels.has_just_closed(number) => return Err(expected_open()),
            (_, Method::ChannelClose(_), _) => output.method(number, &ChannelCloseOk {}),
            _ => {}
        }
        Ok(())
    }
}

/// Opening it, and its channels.
impl Connection {
    fn follow_handshake(&mut self, progress: Progress, cx: &mut Context) {
        match progress {
            Progress::Unfinished => {}
            Progress::Complete => self.request_open(OpenRequest::Connection, cx),
            Progress::Refused => self.lifecycle.enter(State::Flushing),
        }
    }

    fn request_channel(&mut self, number: u16, cx: &mut Context) -> Result<(), Exception> {
        let limit = self.shared.negotiated.channel_max;
        if self.channels.len() >= limit.into() {
            return Err(ReplyCode::NotAllowed.because(format_args!(
                "number of channels opened ({limit}) has reached the negotiated channel_max ({limit})"
            )));
        }
        self.shared.client.footprint.check_room("channel", cx)?;
        self.request_open(OpenRequest::Session(number), cx);
        Ok(())
    }

    fn request_open(&mut self, request: OpenRequest, cx: &mut Context) {
        if self.shared.client.request_open(request, self.channels.len(), cx) {
            self.open(request, cx);
        }
    }

    /// The catalog has decided on a connection or channel that a limit covers.
    pub fn quota_reserved(&mut self, outcome: Result<(), Error>, cx: &mut Context) {
        let Some(request) = self.shared.client.take_open_request() else { return };
        let cause = if let OpenRequest::Connection = request {
            ConnectionOpen::ID
        } else {
            ChannelOpen::ID
        };
        match outcome {
            Ok(()) => self.open(request, cx),
            Err(refusal) => self.fail(Fault { exception: refusal.into(), cause }, cx),
        }
    }

    fn open(&mut self, request: OpenRequest, cx: &mut Context) {
        match request {
            OpenRequest::Connection => {
                cx.counters.connections_opened += 1;
                self.lifecycle.enter(State::Open);
                self.heartbeat = Heartbeat::every(self.shared.negotiated.heartbeat_seconds);
                self.shared.output.method(0, &ConnectionOpenOk {});
                self.shared.client.join_quota_if_limited(0, cx);
                log::opened(&self.shared);
                if let Some(report) = self.report_for_event(cx) {
                    client_events::connection_created(&report, cx);
                }
            }
            OpenRequest::Session(number) => {
                cx.counters.channels_opened += 1;
                self.channels.open(self.addr(), number);
                self.shared.output.method(number, &ChannelOpenOk {});
                if cx.has_events() {
                    client_events::channel_created(number, &self.shared.client, cx);
                }
            }
        }
    }
}

/// What its shard tells it.
impl Connection {
    #[inline]
    pub fn handle(&mut self, addr: SessionAddr, command: ToSession, cx: &mut Context) {
        let Some(channel) =
            self.channels.get_mut(addr.number).filter(|it| it.session().addr() == addr)
        else {
            return cx.outbox.bounce(addr, &command);
        };
        let outcome = channel.handle(command, &mut self.shared, cx);
        if channel.is_closed() {
            self.channels.remove(addr.number);
            self.finish_release();
        }
        outcome.unwrap_or_else(|fault| self.fail(fault, cx));
    }

    /// Returns whether the reply found its requester. If so, the connection returns `replier`'s window.
    pub fn deliver_direct_reply(
        &mut self,
        to: DirectReplyAddr,
        batch: Batch,
        replier: Publisher,
        cx: &mut Context,
    ) -> bool {
        let (number, bytes) = (to.session.number, window_bytes(&batch, 1));
        let found = self
            .channels
            .get_mut(number)
            .and_then(|it| it.session_mut().take_direct_reply(to, batch));
        let Some((tag, delivered)) = found else { return false };
        self.shared.output.deliveries(number, tag, delivered);
        self.shared.client.unread_replies.add(replier, bytes, cx);
        true
    }

    /// Queues have taken so many bytes of its publishes.
    pub fn return_window(&mut self, bytes: usize, cx: &mut Context) {
        self.shared.client.flow.return_window(bytes, cx);
    }

    pub fn exclusive_queues_deleted(&mut self) {
        self.shared.client.exclusive_queues_deleted();
        self.finish_release();
    }

    /// Closes it if its user or its vhost has been deleted. Returns whether it did.
    pub fn close_if_orphaned(&mut self, cx: &mut Context) -> bool {
        let is_logged_in = self.lifecycle.is_open() || self.shared.client.is_opening();
        let refusal = is_logged_in.then(|| self.shared.client.check_exists(cx).err()).flatten();
        refusal.map(|reason| self.close(reason, cx)).is_some()
    }

    /// Follows a change of limits or permissions. Returns whether that has closed a channel.
    pub fn recheck_rights(&mut self, cx: &mut Context) -> bool {
        if !self.lifecycle.is_open() {
            return false;
        }
        self.shared.client.join_quota_if_limited(self.channels.len(), cx);
        self.channels
            .iter_mut()
            .fold(false, |any, channel| channel.recheck_rights(&mut self.shared, cx) | any)
    }

    /// Follows a policy that has changed some queue's consumer timeout.
    pub fn update_timeouts(&mut self, cx: &Context) {
        self.channels.iter_mut().for_each(|channel| channel.session_mut().update_timeouts(cx));
    }

    /// Returns whether it has something to write, or has changed.
    pub fn tick(&mut self, cx: &mut Context) -> bool {
        self.lifecycle.tick();
        if self.lifecycle.is_overdue() {
            self.hang_up("its handshake took too long", cx);
            return true;
        }
        let awaited = self.awaited_memory(cx);
        if self.stall.tick(awaited, cx.settings.consumer_timeout_ms) {
            self.hang_up("it has stopped reading, and the memory of its deliveries is needed", cx);
            return true;
        }
        match self.lifecycle.state() {
            State::Open => self.tick_open(cx),
            State::Handshaking if self.handshake.is_delayed() => match self
                .handshake
                .tick(parts(&mut self.shared), cx)
            {
                Ok(progress) => self.follow_handshake(progress, cx),
                Err(exception) => self.fail(Fault { exception, cause: ConnectionStartOk::ID }, cx),
            },
            _ => return awaited.is_some(),
        }
        !self.lifecycle.is_open()
            || self.shared.output.has_news()
            || !self.shared.low_windows.is_empty()
            || self.pause.is_some()
            || awaited.is_some()
    }

    /// What others wait for, of the memory that its unwritten output takes.
    fn awaited_memory(&self, cx: &Context) -> Option<Awaited> {
        let (output, pool) = (&self.shared.output, cx.account.pool());
        if output.unwritten_bytes() == 0 {
            None
        } else if pool.has_waiting_deliveries() && cx.account.room_bytes(Use::Output) == 0 {
            Some(Awaited::Output)
        } else {
            (output.leased_bytes() > 0 && pool.has_waiting_leases()).then_some(Awaited::Lease)
        }
    }

    fn tick_open(&mut self, cx: &mut Context) {
        self.channels.tick();
        self.shared.client.stay_if_disk_is_full(self.channels.len(), cx);
        let is_held_up = self.pause.is_some_and(|pause| pause != Pause::Output);
        match self.heartbeat.tick(is_held_up) {
            Liveness::Fine => {}
            Liveness::HeartbeatDue => self.shared.output.heartbeat(),
            Liveness::HeartbeatsMissed => {
                return self.hang_up("missed heartbeats from the client", cx);
            }
        }
        self.channels.iter_mut().for_each(|channel| channel.check_timeouts(&mut self.shared, cx));
        let client = &mut self.shared.client;
        if let Err(stalled) =
            client.staging.tick(self.pause, cx).and(client.unread_replies.tick(cx))
        {
            self.close(stalled, cx);
        } else if let Some(cause) = self.shared.peer.certificate_error() {
            let reason = format!("its certificate is no longer trusted: {cause}");
            self.close(ErrorKind::ConnectionForced.because(reason), cx);
        }
    }
}

/// Output.
impl Connection {
    /// Writes what it can, at the end of a turn.
    pub fn flush(&mut self, socket: &mut impl Socket, scratch: &mut Scratch, cx: &mut Context) {
        self.stage_unparsed(cx);
        self.notify_blocked(cx);
        self.shared.client.update_quota(self.channels.len(), cx);
        while let Some(number) = self.shared.confirms_due.pop() {
            self.channels
                .get_mut(number)
                .into_iter()
                .for_each(|it| it.send_confirms(&mut self.shared, cx));
        }
        let (addr, Shared { negotiated, output, low_windows, .. }) =
            (self.addr(), &mut self.shared);
        if output.has_news() {
            self.heartbeat.note_sent();
        }
        // Its heartbeats are stuck behind the paused request, so its reading counts as a sign of life.
        if output.write_backlog(socket) && self.pause == Some(Pause::Output) {
            self.heartbeat.note_received();
        }
        output.flush(addr, negotiated.frame_max, socket, scratch, &mut cx.outbox);
        self.stall.check_progress(output.written_bytes(), || socket.queued_bytes());
        if self.lifecycle.state() == State::Dead {
            output.give_back(addr, &mut cx.outbox);
        } else if output.has_caught_up() {
            low_windows.retain(|&LowWindow { channel, consumer }| {
                self.channels
                    .get_mut(channel)
                    .is_some_and(|it| !it.session_mut().refill_window(consumer, cx))
            });
        }
        self.update_footprint(socket, cx);
        let unwritten_bytes = if self.is_done() { 0 } else { self.shared.output.unwritten_bytes() };
        self.shared.client.unread_replies.update(unwritten_bytes, cx);
        self.shared.client.flow.end_turn();
    }

    fn update_footprint(&mut self, socket: &impl Socket, cx: &mut Context) {
        if self.is_done() {
            return self.shared.client.footprint.depart(&mut cx.gauges);
        }
        let Shared { negotiated, output, client, .. } = &mut self.shared;
        let output_bytes = output.unwritten_bytes() - output.leased_bytes();
        // What a full socket holds is mostly output.
        let sealed_bytes = if output.is_empty() { 0 } else { socket.held_bytes() };
        let input_bytes = self.pause.map_or(0, |_| self.unparsed.unstaged_bytes());
        let held = Holdings {
            sessions: self.channels.len(),
            handshake_bytes: negotiated.client_properties.as_table().as_bytes().len()
                + socket.held_bytes()
                - sealed_bytes,
            input_bytes,
            output_bytes: output_bytes + sealed_bytes,
            unread_bytes: (self.pause == Some(Pause::Output))
                .then(|| output.unsent_reply_bytes().min(output_bytes) + input_bytes),
        };
        client.footprint.update(held, cx);
    }

    /// Counts a frame that is still arriving as staged, and pauses if there is no room for more.
    fn stage_unparsed(&mut self, cx: &mut Context) {
        let client = &mut self.shared.client;
        if !self.lifecycle.is_open()
            || !matches!(self.pause, None | Some(Pause::Staging))
            || client.staging.is_receiving_large()
        {
            self.unparsed.unstage(client, cx);
        } else {
            self.unparsed.stage(client, cx);
            if self.pause.is_none() && !self.unparsed.bytes().is_empty() {
                self.pause = client.staging.admit(cx).err();
            }
        }
        if self.pause != Some(Pause::Lease) {
            client.staging.stop_waiting();
        }
    }

    /// Tells a publisher when the disk or a quota begins and ceases to hold it up. One that waits
    /// for confirms may never publish again, so it is told without that.
    fn notify_blocked(&mut self, cx: &Context) {
        let is_held_up = || {
            matches!(
                self.pause,
                Some(Pause::ShardWindow | Pause::ClientWindow | Pause::StorageQuota)
            )
        };
        let is_blocked = self.shared.client.is_blocked(cx)
            && (self.is_blocked || is_held_up() || self.sessions().any(Session::awaits_receipts));
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked
            && self.shared.negotiated.has_capability("connection.blocked")
        {
            match is_blocked {
                true => {
                    let reason = self.shared.client.block_reason(cx);
                    self.shared.output.method(0, &ConnectionBlocked { reason: reason.as_bytes() })
                }
                false => self.shared.output.method(0, &ConnectionUnblocked {}),
            }
        }
    }

    /// After a flush, whether what it paused for has come: the turn's end, or the client's reading.
    pub fn can_resume(&self) -> bool {
        match self.pause {
            Some(Pause::Output) => self.shared.output.is_empty(),
            pause => pause == Some(Pause::Turn),
        }
    }
}

/// Closing.
impl Connection {
    /// Closes it from the broker's side.
    pub fn close(&mut self, reason: Error, cx: &mut Context) {
        if self.lifecycle.state() != State::Releasing {
            self.fail(reason.into(), cx);
        }
    }

    /// The socket is gone, or is to be given up.
    pub fn hang_up(&mut self, cause: &str, cx: &mut Context) {
        let has_sent_nothing = self.handshake.awaits_header() && self.unparsed().is_empty();
        match self.lifecycle.state() {
            State::Handshaking if has_sent_nothing && !self.lifecycle.is_overdue() => {
                log::left_silently(&self.shared)
            }
            State::Handshaking => log::lost_in_handshake(&self.shared, cause),
            State::Open => log::lost(&self.shared, cause),
            _ => {}
        }
        self.abandon(State::Dead, cx);
    }

    /// Whether its socket is to be closed.
    pub fn is_done(&self) -> bool {
        let state = self.lifecycle.state();
        state == State::Dead || state == State::Flushing && self.shared.output.is_empty()
    }

    fn fail(&mut self, Fault { exception, cause }: Fault, cx: &mut Context) {
        let can_be_told = matches!(self.lifecycle.state(), State::Handshaking | State::Open)
            && !self.handshake.awaits_header();
        if !can_be_told {
            return self.abandon(State::Flushing, cx);
        }
        log::closing(&self.shared, &exception);
        // The channels' last confirms go before the close.
        self.abandon(State::AwaitingCloseOk, cx);
        let (text, reply_code) = (exception.reply_text(), exception.code as u16);
        let MethodId { class: class_id, method: method_id } = cause;
        self.shared.output.method(
            0,
            &ConnectionClose { reply_code, reply_text: text.as_bytes(), class_id, method_id },
        );
    }

    /// Gives up all that it has, without waiting for replies.
    fn abandon(&mut self, state: State, cx: &mut Context) {
        if self.lifecycle.is_open() {
            self.release(cx);
        }
        self.shared.client.leave_catalog(cx);
        self.channels.clear();
        // It stays paused so that `resume` parses the rest, but leaves the lines that wait for the shard.
        self.pause = self.pause.map(|_| Pause::Reply);
        self.lifecycle.enter(state);
    }

    /// Has queues and the catalog take back all that it has.
    fn release(&mut self, cx: &mut Context) {
        self.shared.client.leave_catalog(cx);
        self.channels.iter_mut().for_each(|channel| channel.end(&mut self.shared, cx));
        self.channels.remove_closed();
        self.shared.client.unread_replies.release(cx);
        self.shared.client.delete_exclusive_queues(cx);
        if let Some(report) = self.report_for_event(cx) {
            client_events::connection_closed(&report, cx);
        }
    }

    fn finish_release(&mut self) {
        if self.lifecycle.state() == State::Releasing
            && self.channels.is_empty()
            && !self.shared.client.may_own_queues()
        {
            self.shared.output.method(0, &ConnectionCloseOk {});
            self.lifecycle.enter(State::AwaitingHangUp);
        }
    }
}

/// Moving to another shard.
impl Connection {
    /// The catalog has replied to the request to move.
    pub fn allow_migration(&mut self, is_allowed: bool, cx: &mut Context) {
        self.shared.client.allow_migration(is_allowed, self.channels.len(), cx);
    }

    /// Where it is to go, once nothing more can come for it here.
    #[inline]
    pub fn destination(&self) -> Option<ShardId> {
        let awaits_commands = |session: &Session| session.is_busy() || session.awaits_receipts();
        self.shared
            .client
            .destination()
            .filter(|_| self.lifecycle.is_open() && !self.sessions().any(awaits_commands))
    }

    pub fn depart(&mut self, cx: &mut Context) {
        self.shared.client.depart(cx);
    }

    pub fn arrive(&mut self, addr: ConnectionAddr, cx: &mut Context) {
        self.shared.client.arrive(addr, cx);
        self.channels.iter_mut().for_each(|channel| channel.session_mut().readdress(addr));
        // This shard may have applied changes while the connection was on neither.
        self.close_if_orphaned(cx);
        self.recheck_rights(cx);
    }
}

/// Its figures.
impl Connection {
    pub fn addr(&self) -> ConnectionAddr {
        self.shared.client.addr()
    }

    pub fn client(&self) -> &Client {
        &self.shared.client
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.channels.iter().map(Channel::session)
    }

    pub fn add_to(&self, totals: &mut ShardReport) {
        totals.connections += u64::from(self.lifecycle.is_open());
        for session in self.sessions().filter(|it| it.is_open()) {
            let counts = session.counts();
            totals.channel_load += session.load();
            totals.counters.messages += counts;
            totals.channels += 1;
            totals.publishers += u64::from(counts[Event::Publish] > 0);
        }
    }

    fn report_for_event(&self, cx: &Context) -> Option<ConnectionReport> {
        cx.has_events().then(|| self.report(SocketBytes::default(), cx))?
    }

    /// `None` unless it is open.
    pub fn report(&self, bytes: SocketBytes, cx: &Context) -> Option<ConnectionReport> {
        self.lifecycle
            .is_open()
            .then(|| report::of(&self.shared, &self.channels, self.pause, bytes, cx))
    }
}
