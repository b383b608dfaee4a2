//! Publishing into one queue under any exchange's name and key, as `leveret move` does.
//!
//! Such a publish has the `immediate` flag, which is refused otherwise. So no other publish pays
//! for this, and a broker that lacks it refuses the message rather than routing it. The first goes
//! to [`MOVE_EXCHANGE`], and its routing key chooses the queue for those that follow.

use crate::base::ids::Name;
use crate::message::{self, Batch, BatchMeta, Message, Properties, TableBuf, Value};

use crate::protocol::amqp091::codec::{Exception, MOVE_EXCHANGE, ReplyCode};
use crate::session::{Client, Context, Session};
use crate::topology::QueueSettings;

#[derive(Default)]
pub(super) struct MoveTarget(Option<Name>);

impl MoveTarget {
    #[cold]
    pub(super) fn publish(
        &mut self,
        message: Message,
        session: &mut Session,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        match (&self.0, session.is_transactional()) {
            (_, false) if message.exchange() == MOVE_EXCHANGE => {
                self.choose(message.routing_key(), session, client, cx)
            }
            (Some(queue), false) => Ok(session.publish_to_queue(queue, message, client, cx)?),
            _ => Err(ReplyCode::NotImplemented.because("immediate=true")),
        }
    }

    /// Answers with a return whose headers are the queue's limits, its policies included.
    fn choose(
        &mut self,
        name: &[u8],
        session: &mut Session,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let def = Session::writable_queue(name, client, cx)?;
        let limits = limits(&def.settings, cx.settings.message_max_bytes);
        self.0 = Some(def.name.clone());

        let properties = Properties { headers: Some(limits.as_table()), ..Default::default() };
        let mut frames = Vec::new();
        message::write(&mut frames, MOVE_EXCHANGE, name, &properties, b"");
        let answer =
            Batch::parse(frames.into(), BatchMeta::default()).expect("it is a whole message");
        session.return_publish(answer, cx);
        Ok(())
    }
}

fn limits(settings: &QueueSettings, message_max_bytes: usize) -> TableBuf {
    let mut limits = TableBuf::default();
    for (name, limit) in [
        ("x-max-length", settings.max_length),
        ("x-max-length-bytes", settings.max_length_bytes),
        ("x-max-message-size", Some(message_max_bytes as u64)),
    ] {
        limits.extend(limit.map(|it| (name.as_bytes(), Value::I64(it as i64))));
    }
    // Whatever its overflow mode, a full queue refuses these publishes.
    limits.with("x-reject-publish", Value::Bool(true))
}
