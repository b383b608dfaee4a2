//! A session on a shard that has a topology and no queues. The tests play the parts of the
//! queues and the catalog.

use super::*;
use crate::base::error::ErrorKind;
use crate::base::ids::{ConnectionAddr, ExchangeId, LaneId, Name, QueueAddr, SessionAddr, ShardId};
use crate::base::memory::{Account, Pool};
use crate::base::settings::Settings;

use crate::command::batcher::Input;
use crate::command::*;
use crate::message::tests::batch_of;
use crate::message::{self, Annotations, Properties};
use crate::topology::*;

pub(crate) fn context() -> Context {
    let settings = Settings::default();
    let account = Account::new(Pool::of(&settings));
    Context::new(ShardId(0), settings, account, [0; 32], 0)
}

pub(super) fn connection(slot: u32) -> ConnectionAddr {
    ConnectionAddr { shard: ShardId(0), slot, generation: 1 }
}

struct Rig {
    session: Session,
    client: Client,
    cx: Context,
}

impl Rig {
    /// With a queue named `q`.
    fn new() -> Self {
        let (mut cx, vhost, user) = (context(), Name::from("/"), Name::from("guest"));
        let spec = QueueSpec { name: b"q", durable: true, ..QueueSpec::default() };
        let exchanges = (1..)
            .zip(ExchangeDef::predeclared(&vhost))
            .map(|(id, def)| Entity::Exchange(ExchangeDef { id: ExchangeId(id), ..def }.into()));
        let entities = [
            Entity::Vhost(VhostDef { name: vhost.clone(), ..VhostDef::default() }.into()),
            Entity::User(UserDef { name: user.clone(), ..UserDef::default() }.into()),
            Entity::Permission(PermissionDef::full(vhost.clone(), user.clone()).into()),
            Entity::Queue(QueueDef::declared(vhost.clone(), &spec, connection(1)).unwrap().into()),
        ];
        entities.into_iter().chain(exchanges).for_each(|it| cx.routing.apply(&Change::Add(it)));
        let session =
            Session::new(SessionAddr { connection: connection(1), number: 1, generation: 1 });
        Self { session, client: Client::for_api(connection(1), user, vhost), cx }
    }

    fn queue(&self) -> QueueAddr {
        self.cx.routing.topology.queue_named(b"/", b"q").unwrap().addr()
    }

    fn handle(&mut self, command: ToSession) {
        self.session.handle(command, &mut self.client, &mut self.cx).unwrap();
    }

    fn events(&mut self) -> Vec<Event> {
        self.cx.events.drain(..).collect()
    }

    /// What the session sends when it is flushed.
    fn commands(&mut self) -> Vec<Command> {
        self.session.send_gathered(&Input::default(), &mut self.client, &mut self.cx);
        std::iter::from_fn(|| self.cx.outbox.next_local()).collect()
    }

    fn publish(&mut self, key: &str, mandatory: bool) {
        let mut frames = Vec::new();
        message::write(&mut frames, b"", key.as_bytes(), &Properties::default(), b"body");
        self.session.begin_publishing(&mut self.cx);
        self.session.publish(frames, mandatory, &mut self.client, &mut self.cx).unwrap();
    }

    /// Starts a consumer, and delivers it three messages with the tags 1 to 3.
    fn consume_three(&mut self) {
        let spec = ConsumerSpec { queue: b"q", tag: b"c", ..ConsumerSpec::default() };
        self.session.subscribe(spec, &mut self.client, &mut self.cx).unwrap();
        let [Command::Queue(_, ToQueue::Request(_, QueueRequest::Subscribe(terms)))] =
            &self.commands()[..]
        else {
            panic!()
        };
        self.handle(ToSession::QueueReply(QueueReply::Subscribed(Ok(()))));
        let (queue, batch, annotations) =
            (self.queue(), batch_of(&["a", "b", "c"]), Annotations::None);
        let delivery = Delivery {
            queue,
            lane: LaneId(0),
            seq: 10,
            redelivered: false,
            no_ack: false,
            batch,
            annotations,
        };
        self.handle(ToSession::Deliver(terms.id, delivery));
        self.events();
    }

    fn ack(&mut self, last: u64) -> Result<(), ErrorKind> {
        let tags = Tags { last, multiple: false };
        self.session
            .settle(tags, Outcome::Accept, &Input::default(), &mut self.client, &mut self.cx)
            .map_err(|it| it.kind)
    }
}

#[test]
fn a_publish_is_confirmed_only_after_its_receipt() {
    let rig = &mut Rig::new();
    rig.session.enable_confirms().unwrap();
    rig.publish("q", false);
    let [Command::Shard(ToShard::Enqueue(Enqueue { receipt: Some(id), .. }))] = rig.commands()[..]
    else {
        panic!()
    };
    rig.session.poll_confirms(&mut rig.cx);
    assert!(rig.events().is_empty());
    rig.handle(ToSession::Receipt(Receipt { id, refusals: Vec::new(), late_refusals: Vec::new() }));
    rig.session.poll_confirms(&mut rig.cx);
    assert!(matches!(
        rig.events()[..],
        [Event::ConfirmsReady, Event::Confirm(Confirm { number: 1, is_taken: true, .. })]
    ));
}

#[test]
fn an_unroutable_message_is_returned_before_it_is_confirmed_and_only_if_mandatory() {
    let rig = &mut Rig::new();
    rig.publish("nowhere", false);
    assert!(rig.events().is_empty());
    rig.session.enable_confirms().unwrap();
    rig.publish("nowhere", true);
    assert!(matches!(rig.events()[..], [Event::Returned { .. }, Event::ConfirmsReady]));
}

#[test]
fn a_row_of_acks_travels_as_one_command_and_a_tag_is_settled_once() {
    let rig = &mut Rig::new();
    rig.consume_three();
    assert_eq!(
        [1, 2, 2].map(|tag| rig.ack(tag)),
        [Ok(()), Ok(()), Err(ErrorKind::PreconditionFailed)]
    );
    let [Command::Queue(_, ToQueue::Settle(_, settlement))] = &rig.commands()[..] else { panic!() };
    assert_eq!(settlement.range.seqs, 10..12);
}

#[test]
fn a_commit_sends_its_acks_only_when_its_publishes_are_safe() {
    let rig = &mut Rig::new();
    rig.consume_three();
    rig.session.enable_transactions(&mut rig.client).unwrap();
    rig.ack(1).unwrap();
    rig.publish("q", false);
    assert!(rig.commands().is_empty());
    rig.session.commit(&mut rig.client, &mut rig.cx).unwrap();
    let [Command::Shard(ToShard::Enqueue(Enqueue { receipt: Some(id), .. }))] = rig.commands()[..]
    else {
        panic!()
    };
    rig.handle(ToSession::Receipt(Receipt { id, refusals: Vec::new(), late_refusals: Vec::new() }));
    let commands = rig.commands();
    assert!(matches!(
        commands[..],
        [
            Command::Queue(_, ToQueue::Settle(..)),
            Command::Queue(_, ToQueue::Request(_, QueueRequest::Sync))
        ]
    ));
    assert!(rig.events().is_empty());
    rig.handle(ToSession::QueueReply(QueueReply::Synced));
    assert!(matches!(rig.events()[..], [Event::Reply(Reply::Committed)]));
}

#[test]
fn a_delete_is_answered_only_when_the_catalog_has_removed_the_queue() {
    let rig = &mut Rig::new();
    rig.session.delete_queue(b"q", DeleteConditions::default(), &rig.client, &mut rig.cx).unwrap();
    rig.handle(ToSession::QueueReply(QueueReply::Deleted(Ok(Deleted {
        queue: rig.queue().id(),
        messages: 7,
    }))));
    assert!(rig.session.is_busy() && rig.events().is_empty());
    let asked = rig.cx.outbox.take_for_catalog().unwrap();
    assert!(matches!(asked[..], [ToCatalog::Request(Some(_), CatalogRequest::RemoveQueue(..))]));
    rig.handle(ToSession::CatalogReply(CatalogReply::QueueRemoved));
    assert!(matches!(rig.events()[..], [Event::Reply(Reply::QueueDeleted { messages: 7 })]));
}

#[test]
fn a_close_waits_until_the_queue_has_taken_back_the_deliveries() {
    let rig = &mut Rig::new();
    rig.consume_three();
    rig.session.close(&mut rig.client, &mut rig.cx);
    assert!(matches!(
        rig.commands()[..],
        [Command::Queue(_, ToQueue::Request(_, QueueRequest::EndSession(_)))]
    ));
    assert!(rig.events().is_empty());
    rig.handle(ToSession::QueueReply(QueueReply::SessionEnded { ended: None }));
    assert!(matches!(rig.events()[..], [Event::Reply(Reply::Closed)]));
    rig.cx.gauges.balances(&mut |name, value| assert!(value == 0, "{name}"));
}
