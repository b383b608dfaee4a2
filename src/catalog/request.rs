//! Carrying out what a session asks.

use super::definitions::Definitions;
use super::{declare, delete};
use crate::command::{CatalogReply, CatalogRequest};
use crate::topology::NamedBy;

/// A request that is refused has changed nothing.
pub(super) fn execute(definitions: &mut Definitions, request: &CatalogRequest) -> CatalogReply {
    match request {
        CatalogRequest::DeclareQueue { def, server_named, creation_rights, .. } => {
            let allowed = definitions
                .topology()
                .queue_named(&def.vhost, &def.name)
                .map(drop)
                .or(creation_rights.clone());
            let named_by = if *server_named { NamedBy::Server } else { NamedBy::Client };
            CatalogReply::QueueDeclared(
                allowed.and_then(|()| declare::queue(definitions, def, named_by)),
            )
        }
        CatalogRequest::RemoveQueue(id, _) => {
            delete::listed_queue(definitions, *id);
            CatalogReply::QueueRemoved
        }
        CatalogRequest::DeclareExchange { def, creation_rights, .. } => {
            let allowed = definitions
                .topology()
                .exchange_named(&def.vhost, &def.name)
                .map(drop)
                .or(creation_rights.clone());
            CatalogReply::ExchangeDeclared(
                allowed.and_then(|()| declare::exchange(definitions, def)),
            )
        }
        CatalogRequest::DeleteExchange { vhost, name, if_unused, .. } => {
            let condition =
                if *if_unused { delete::Condition::IfUnused } else { delete::Condition::Always };
            CatalogReply::ExchangeDeleted(delete::exchange(definitions, vhost, name, condition))
        }
        CatalogRequest::Bind(request) => {
            CatalogReply::Bound(declare::binding(definitions, request))
        }
        CatalogRequest::Unbind(request) => {
            CatalogReply::Unbound(delete::binding(definitions, request))
        }
    }
}
