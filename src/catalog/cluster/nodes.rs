//! The changes to the roster that are not about leases: an operator's, and those that follow from
//! what groups have done.

use std::sync::Arc;

use super::admission::Outlook;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::NodeId;
use crate::command::cluster::NodeEdit;
use crate::topology::roster::{Duty, Roster};

pub(super) fn edit(roster: &mut Arc<Roster>, edit: &NodeEdit) -> Result<(), Error> {
    let (name, duty) = match edit {
        NodeEdit::Drain(name) => (name, Duty::Drained),
        NodeEdit::Revive(name) => (name, Duty::Full),
        NodeEdit::Remove(name) => (name, Duty::Removed),
        NodeEdit::Rebalance => {
            let roster = Arc::make_mut(roster);
            roster
                .nodes
                .values_mut()
                .filter(|it| it.duty == Duty::Drained)
                .for_each(|it| it.duty = Duty::Full);
            roster.complete_groups(None);
            return Ok(());
        }
    };
    let not_found = || ErrorKind::NotFound.because(format_args!("no node '{name}' in the cluster"));
    let (node, def) = roster.node_named(name).ok_or_else(not_found)?;
    let refuse = |reason: &str| {
        Err(ErrorKind::PreconditionFailed.because(format_args!("node '{name}' {reason}")))
    };
    if def.duty == Duty::Removed && duty != Duty::Removed {
        return refuse("is being removed");
    }
    let others =
        Vec::from_iter(roster.staying_nodes().filter(|it| it.0 != node).map(|it| it.1.is_serving));
    if duty == Duty::Removed
        && 2 * others.iter().filter(|&&is_serving| is_serving).count() <= others.len()
    {
        return refuse("is needed, as no majority of the other nodes is running");
    }
    let roster = Arc::make_mut(roster);
    roster.nodes.entry(node).and_modify(|def| def.duty = duty);
    roster.complete_groups(None);
    Ok(())
}

/// Notes the groups that have their members, and drops the removed nodes that no group has any more.
pub(super) fn follow_groups(
    roster: &mut Arc<Roster>,
    catalog_voters: &[NodeId],
    outlook: &Outlook,
) {
    let mut has_settled = false;
    for status in outlook.peers.heard(outlook.now_ms).flat_map(|(_, status)| &status.groups) {
        let epoch = roster.copies_of(status.id).and_then(|it| it.unsettled_epoch());
        if epoch.is_some() && epoch == status.settled_epoch {
            Arc::make_mut(roster).settle(status.id);
            has_settled = true;
        }
    }
    if has_settled | replace_damaged_copies(roster, outlook) {
        Arc::make_mut(roster).complete_groups(None);
    }
    let is_free = |node| {
        !catalog_voters.contains(&node)
            && !roster.replicated_groups().any(|(_, it)| it.is_held_by(node))
    };
    if let Some((&node, _)) =
        roster.nodes.iter().find(|(node, def)| def.duty == Duty::Removed && is_free(**node))
    {
        Arc::make_mut(roster).nodes.remove(&node);
    }
}

/// A copy that is damaged leaves its group, is dropped, and is then filled anew like any other. So
/// it never votes on what it has lost. Returns whether copies must be dealt again.
fn replace_damaged_copies(roster: &mut Arc<Roster>, outlook: &Outlook) -> bool {
    let mut has_changed = false;
    let heard = outlook.peers.heard(outlook.now_ms);
    for (process, status) in heard.filter(|(it, _)| it.serves_in(outlook.roster)) {
        for (id, copies) in outlook.roster.replicated_groups() {
            let (node, is_found) = (process.node, status.damaged.contains(&id));
            let is_damaged = is_found || copies.is_damaged(node) && copies.is_held_by(node);
            let led = status.groups.iter().find(|it| it.id == id);
            if is_damaged != copies.is_damaged(node) {
                Arc::make_mut(roster).set_damaged(id, node, is_damaged);
                has_changed = true;
            } else if let Some(spare) =
                led.and_then(|it| roster.copies_of(id)?.spare_damaged(&it.online))
            {
                Arc::make_mut(roster).remove_copy(id, spare);
                has_changed = true;
            }
        }
    }
    has_changed
}
