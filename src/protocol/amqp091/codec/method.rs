//! Every method, declared once. Its struct, its decoder and its encoder are derived.

use crate::message::field::{Reader, Writer};
use crate::message::{LongStr, Malformed, Table, frame};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MethodId {
    pub class: u16,
    pub method: u16,
}

pub trait Encode {
    /// Appends the method as a whole frame.
    fn encode(&self, channel: u16, out: &mut Vec<u8>);
}

/// Types in brackets are reserved fields: skipped when read, and written empty.
macro_rules! methods {
    ($(
        $class:literal $method:literal $text:literal $name:ident $(<$life:lifetime>)?
        $([$before:ty])? { $($field:ident: $type:ty),* } $([$($after:ty),*])?
    )*) => {
        $(
            #[doc = concat!("`", $text, "`")]
            #[derive(Clone, Copy, Debug, Default, PartialEq)]
            pub struct $name $(<$life>)? {
                $(pub $field: $type,)*
            }

            impl $(<$life>)? $name $(<$life>)? {
                pub const ID: MethodId = MethodId { class: $class, method: $method };

                /// Reads the fields that follow the class and method ids.
                #[inline]
                pub fn decode(fields: & $($life)? [u8]) -> Result<Self, Malformed> {
                    #[allow(unused_mut)]
                    let mut reader = Reader::new(fields);
                    $(reader.read::<$before>()?;)?
                    let method = Self { $($field: reader.read()?,)* };
                    $($(reader.read::<$after>()?;)*)?
                    reader.finish().map(|()| method)
                }
            }

            impl $(<$life>)? Encode for $name $(<$life>)? {
                #[inline]
                fn encode(&self, channel: u16, out: &mut Vec<u8>) {
                    frame::write(out, frame::METHOD, channel, |out| {
                        Writer::new(out).write(Self::ID.class).write(Self::ID.method)
                            $(.write(<$before>::default()))?
                            $(.write(self.$field))*
                            $($(.write(<$after>::default()))*)?;
                    });
                }
            }
        )*

        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Method<'a> {
            $($name($name $(<$life>)?),)*
        }

        impl<'a> Method<'a> {
            /// Reads the payload of a method frame.
            pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
                let (id, fields) = MethodId::split(payload)?;
                match (id.class, id.method) {
                    $(($class, $method) => $name::decode(fields).map(Self::$name),)*
                    (class, method) => Err(Malformed::UnknownMethod(class, method)),
                }
            }

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $text,)*
                }
            }
        }

        impl Encode for Method<'_> {
            fn encode(&self, channel: u16, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(method) => method.encode(channel, out),)*
                }
            }
        }
    };
}

impl MethodId {
    /// Splits the payload of a method frame into its ids and its fields.
    #[inline(always)]
    pub fn split(payload: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut reader = Reader::new(payload);
        Ok((Self { class: reader.read()?, method: reader.read()? }, reader.rest()))
    }
}

type Short<'a> = &'a [u8];

methods! {
    10 10 "connection.start" ConnectionStart<'a> {
        version_major: u8, version_minor: u8, server_properties: Table<'a>,
        mechanisms: LongStr<'a>, locales: LongStr<'a>
    }
    10 11 "connection.start-ok" ConnectionStartOk<'a> {
        client_properties: Table<'a>, mechanism: Short<'a>, response: LongStr<'a>, locale: Short<'a>
    }
    10 20 "connection.secure" ConnectionSecure<'a> { challenge: LongStr<'a> }
    10 21 "connection.secure-ok" ConnectionSecureOk<'a> { response: LongStr<'a> }
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 "connection.open" ConnectionOpen<'a> { vhost: Short<'a> } [Short, bool]
    10 41 "connection.open-ok" ConnectionOpenOk [Short] {}
    10 50 "connection.close" ConnectionClose<'a> {
        reply_code: u16, reply_text: Short<'a>, class_id: u16, method_id: u16
    }
    10 51 "connection.close-ok" ConnectionCloseOk {}
    10 60 "connection.blocked" ConnectionBlocked<'a> { reason: Short<'a> }
    10 61 "connection.unblocked" ConnectionUnblocked {}
    10 70 "connection.update-secret" ConnectionUpdateSecret<'a> {
        new_secret: LongStr<'a>, reason: Short<'a>
    }
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk {}

    20 10 "channel.open" ChannelOpen [Short] {}
    20 11 "channel.open-ok" ChannelOpenOk [LongStr] {}
    20 20 "channel.flow" ChannelFlow { active: bool }
    20 21 "channel.flow-ok" ChannelFlowOk { active: bool }
    20 40 "channel.close" ChannelClose<'a> {
        reply_code: u16, reply_text: Short<'a>, class_id: u16, method_id: u16
    }
    20 41 "channel.close-ok" ChannelCloseOk {}

    30 10 "access.request" AccessRequest<'a> { realm: Short<'a>, rights: u8 }
    30 11 "access.request-ok" AccessRequestOk { ticket: u16 }

    40 10 "exchange.declare" ExchangeDeclare<'a> [u16] {
        exchange: Short<'a>, kind: Short<'a>, passive: bool, durable: bool, auto_delete: bool,
        internal: bool, no_wait: bool, arguments: Table<'a>
    }
    40 11 "exchange.declare-ok" ExchangeDeclareOk {}
    40 20 "exchange.delete" ExchangeDelete<'a> [u16] {
        exchange: Short<'a>, if_unused: bool, no_wait: bool
    }
    40 21 "exchange.delete-ok" ExchangeDeleteOk {}
    40 30 "exchange.bind" ExchangeBind<'a> [u16] {
        destination: Short<'a>, source: Short<'a>, routing_key: Short<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    40 31 "exchange.bind-ok" ExchangeBindOk {}
    40 40 "exchange.unbind" ExchangeUnbind<'a> [u16] {
        destination: Short<'a>, source: Short<'a>, routing_key: Short<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    40 51 "exchange.unbind-ok" ExchangeUnbindOk {}

    50 10 "queue.declare" QueueDeclare<'a> [u16] {
        queue: Short<'a>, passive: bool, durable: bool, exclusive: bool, auto_delete: bool,
        no_wait: bool, arguments: Table<'a>
    }
    50 11 "queue.declare-ok" QueueDeclareOk<'a> {
        queue: Short<'a>, message_count: u32, consumer_count: u32
    }
    50 20 "queue.bind" QueueBind<'a> [u16] {
        queue: Short<'a>, exchange: Short<'a>, routing_key: Short<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    50 21 "queue.bind-ok" QueueBindOk {}
    50 30 "queue.purge" QueuePurge<'a> [u16] { queue: Short<'a>, no_wait: bool }
    50 31 "queue.purge-ok" QueuePurgeOk { message_count: u32 }
    50 40 "queue.delete" QueueDelete<'a> [u16] {
        queue: Short<'a>, if_unused: bool, if_empty: bool, no_wait: bool
    }
    50 41 "queue.delete-ok" QueueDeleteOk { message_count: u32 }
    50 50 "queue.unbind" QueueUnbind<'a> [u16] {
        queue: Short<'a>, exchange: Short<'a>, routing_key: Short<'a>, arguments: Table<'a>
    }
    50 51 "queue.unbind-ok" QueueUnbindOk {}

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, global: bool }
    60 11 "basic.qos-ok" BasicQosOk {}
    60 20 "basic.consume" BasicConsume<'a> [u16] {
        queue: Short<'a>, consumer_tag: Short<'a>, no_local: bool, no_ack: bool, exclusive: bool,
        no_wait: bool, arguments: Table<'a>
    }
    60 21 "basic.consume-ok" BasicConsumeOk<'a> { consumer_tag: Short<'a> }
    60 30 "basic.cancel" BasicCancel<'a> { consumer_tag: Short<'a>, no_wait: bool }
    60 31 "basic.cancel-ok" BasicCancelOk<'a> { consumer_tag: Short<'a> }
    60 40 "basic.publish" BasicPublish<'a> [u16] {
        exchange: Short<'a>, routing_key: Short<'a>, mandatory: bool, immediate: bool
    }
    60 50 "basic.return" BasicReturn<'a> {
        reply_code: u16, reply_text: Short<'a>, exchange: Short<'a>, routing_key: Short<'a>
    }
    60 60 "basic.deliver" BasicDeliver<'a> {
        consumer_tag: Short<'a>, delivery_tag: u64, redelivered: bool, exchange: Short<'a>,
        routing_key: Short<'a>
    }
    60 70 "basic.get" BasicGet<'a> [u16] { queue: Short<'a>, no_ack: bool }
    60 71 "basic.get-ok" BasicGetOk<'a> {
        delivery_tag: u64, redelivered: bool, exchange: Short<'a>, routing_key: Short<'a>,
        message_count: u32
    }
    60 72 "basic.get-empty" BasicGetEmpty [Short] {}
    60 80 "basic.ack" BasicAck { delivery_tag: u64, multiple: bool }
    60 90 "basic.reject" BasicReject { delivery_tag: u64, requeue: bool }
    60 100 "basic.recover-async" BasicRecoverAsync { requeue: bool }
    60 110 "basic.recover" BasicRecover { requeue: bool }
    60 111 "basic.recover-ok" BasicRecoverOk {}
    60 120 "basic.nack" BasicNack { delivery_tag: u64, multiple: bool, requeue: bool }

    85 10 "confirm.select" ConfirmSelect { no_wait: bool }
    85 11 "confirm.select-ok" ConfirmSelectOk {}

    90 10 "tx.select" TxSelect {}
    90 11 "tx.select-ok" TxSelectOk {}
    90 20 "tx.commit" TxCommit {}
    90 21 "tx.commit-ok" TxCommitOk {}
    90 30 "tx.rollback" TxRollback {}
    90 31 "tx.rollback-ok" TxRollbackOk {}
}
