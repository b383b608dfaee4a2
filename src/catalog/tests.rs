//! The catalog as a whole, on storage in memory that can be made to fail.

use std::collections::BTreeMap;
use std::io;

use super::*;
use crate::command::Edit;
use crate::topology::{Entity, PermissionDef, QueueDef, VhostDef};

#[derive(Default)]
struct Memory {
    entries: BTreeMap<Vec<u8>, Vec<u8>>,
    is_full: bool,
}

impl Storage for Memory {
    fn scan(&mut self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.entries.iter().try_for_each(|(key, value)| visit(key, value))
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<()> {
        if self.is_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        for write in writes {
            self.entries.remove(&write.key);
            self.entries.extend(write.value.clone().map(|value| (write.key.clone(), value)));
        }
        Ok(())
    }
}

fn open(storage: &mut Memory) -> Catalog {
    Catalog::open(storage, 1, &Defaults::default()).unwrap().0
}

fn handle(catalog: &mut Catalog, storage: &mut Memory, requests: Vec<CatalogRequest>) {
    let commands = requests.into_iter().map(|it| ToCatalog::Request(None, it)).collect();
    catalog.handle(commands, storage, |_, _| {});
}

/// Declares a queue, which is durable if that is its name.
fn declare(name: &str) -> CatalogRequest {
    let durable = name == "durable";
    let def = QueueDef { vhost: "/".into(), name: name.into(), durable, ..QueueDef::default() };
    CatalogRequest::DeclareQueue {
        def: def.into(),
        server_named: false,
        creation_rights: Ok(()),
        author: None,
    }
}

fn find(catalog: &Catalog, name: &str) -> Option<QueueId> {
    catalog.definitions.topology().queue_named(b"/", name.as_bytes()).ok().map(|def| def.id)
}

#[test]
fn only_durable_queues_survive_a_restart() {
    let storage = &mut Memory::default();
    handle(&mut open(storage), storage, vec![declare("durable"), declare("transient")]);
    let catalog = open(storage);
    assert!(find(&catalog, "durable").is_some() && find(&catalog, "transient").is_none());
}

#[test]
fn a_full_disk_refuses_only_what_must_be_stored() {
    let storage = &mut Memory::default();
    let mut catalog = open(storage);
    storage.is_full = true;
    handle(&mut catalog, storage, vec![declare("durable"), declare("transient")]);
    assert!(find(&catalog, "durable").is_none() && find(&catalog, "transient").is_some());
}

#[test]
fn a_removal_that_cannot_be_stored_is_retried() {
    let storage = &mut Memory::default();
    let mut catalog = open(storage);
    handle(&mut catalog, storage, vec![declare("durable")]);
    let id = find(&catalog, "durable").unwrap();
    storage.is_full = true;
    handle(&mut catalog, storage, vec![CatalogRequest::RemoveQueue(id, None)]);
    assert_eq!(find(&catalog, "durable"), Some(id));
    storage.is_full = false;
    handle(&mut catalog, storage, Vec::new());
    assert!(matches!(open(storage).placement(id), Placement::Deleted));
}

/// A catalog with a retired queue called "durable", and that queue's id.
fn with_retired_queue(storage: &mut Memory) -> (Catalog, QueueId) {
    let mut catalog = open(storage);
    handle(&mut catalog, storage, vec![declare("durable")]);
    let id = find(&catalog, "durable").unwrap();
    catalog.handle(vec![ToCatalog::RetireQueue { id, at_ms: 7, author: None }], storage, |_, _| {});
    (catalog, id)
}

#[test]
fn a_retired_queue_survives_a_restart_beside_a_new_one_of_its_name() {
    let storage = &mut Memory::default();
    let (mut catalog, id) = with_retired_queue(storage);
    assert_eq!(find(&catalog, "durable"), None);
    handle(&mut catalog, storage, vec![CatalogRequest::RemoveQueue(id, None), declare("durable")]);
    let new = find(&catalog, "durable").unwrap();

    let mut catalog = open(storage);
    assert_eq!(catalog.definitions.topology().queue(id).unwrap().retired_ms, Some(7));
    catalog.handle(vec![ToCatalog::QueueDrained(id, None)], storage, |_, _| {});
    assert!(matches!(catalog.placement(id), Placement::Deleted));
    assert_eq!(find(&catalog, "durable"), Some(new));
}

#[test]
fn a_retired_queue_goes_with_its_vhost() {
    let (mut catalog, id) = with_retired_queue(&mut Memory::default());
    let vhost = Entity::Vhost(VhostDef { name: "/".into(), ..VhostDef::default() }.into());
    edit::apply(&mut catalog.definitions, &[Edit::Delete(vhost)]).unwrap();
    assert!(matches!(catalog.placement(id), Placement::Deleted));
}

#[test]
fn a_stored_pattern_that_does_not_compile_stops_no_start_and_grants_nothing() {
    let storage = &mut Memory::default();
    open(storage);
    for value in storage.entries.values_mut().filter(|it| it.ends_with(b".*")) {
        value.iter_mut().filter(|byte| **byte == b'*').for_each(|byte| *byte = b'(');
    }
    let permission = open(storage).snapshot().into_iter().find_map(|change| match change {
        Change::Add(Entity::Permission(def)) => Some(def),
        _ => None,
    });
    assert!(permission.is_some_and(|it| it.read.as_str() == ".(" && !it.read.matches(b"q")));
}

#[test]
fn one_refused_edit_undoes_those_before_it() {
    let definitions = &mut open(&mut Memory::default()).definitions;
    let vhost = Entity::Vhost(VhostDef { name: "new".into(), ..VhostDef::default() }.into());
    let permission = Entity::Permission(PermissionDef::full("new".into(), "nobody".into()).into());
    let refusal = edit::apply(definitions, &[vhost, permission].map(Edit::Put)).unwrap_err();
    assert_eq!(refusal.index, Some(1));
    assert!(definitions.topology().vhost(b"new").is_none());
    assert!(definitions.take_changes().is_empty());
}
