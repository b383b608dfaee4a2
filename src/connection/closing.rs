//! The ways in which a connection ends.

use super::{Connection, Context, Fault, Pause, State};
use crate::base::limits::{HANDSHAKE_TIMEOUT_MS, STOP_GRACE_MS};
use crate::command::ToCatalog;
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, MethodId};

impl Connection {
    /// Has queues and the catalog let go of all that it has.
    pub(super) fn release(&mut self, cx: &mut Context) {
        self.leave_seat(cx);
        self.channels.values_mut().for_each(|channel| channel.end(&mut self.link, cx));
        self.channels.retain(|_, channel| !channel.is_closed());
        if self.link.may_own_queues {
            cx.outbox.catalog.push(ToCatalog::DeleteExclusive(self.addr()));
        }
    }

    pub(super) fn finish_release(&mut self) {
        if self.state == State::Releasing && self.channels.is_empty() && !self.link.may_own_queues {
            self.link.output.method(0, &ConnectionCloseOk {});
            self.enter(State::Parting);
        }
    }

    /// Lets go of everything without waiting for answers.
    pub(super) fn abandon(&mut self, state: State, cx: &mut Context) {
        if self.state == State::Open {
            self.release(cx);
        }
        self.leave_seat(cx);
        self.channels.clear();
        self.link.flow.pause = self.link.flow.pause.map(|_| Pause::Answer);
        self.enter(state);
    }

    pub(super) fn fail(&mut self, Fault(exception, cause): Fault, cx: &mut Context) {
        if matches!(
            self.state,
            State::AwaitingHeader
                | State::Releasing
                | State::Parting
                | State::Closing
                | State::Finished
                | State::Dead
        ) {
            return self.abandon(State::Finished, cx);
        }
        self.log_failure(&exception);
        self.channels.values_mut().for_each(|channel| channel.send_confirms(&mut self.link));
        let (text, reply_code) = (exception.reply_text(), exception.code as u16);
        let MethodId { class: class_id, method: method_id } = cause;
        let close =
            ConnectionClose { reply_code, reply_text: text.as_bytes(), class_id, method_id };
        self.link.output.method(0, &close);
        self.abandon(State::Closing, cx);
    }

    /// Discards input until the client hangs up, or has had a moment to read why it should.
    pub(super) fn part_soon(&mut self) {
        (self.state, self.state_ms) = (State::Parting, HANDSHAKE_TIMEOUT_MS - STOP_GRACE_MS);
    }

    /// Closes it from the broker's side.
    pub fn close(&mut self, reason: Exception, cx: &mut Context) {
        if self.state != State::Releasing {
            self.fail(reason.into(), cx);
        }
    }

    /// The socket is gone, or is to be given up.
    pub fn hang_up(&mut self, cause: &str, cx: &mut Context) {
        self.log_loss(cause);
        self.abandon(State::Dead, cx);
    }
}
