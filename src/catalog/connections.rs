//! What the catalog knows of one node's connections. None of it is stored.

use super::migrations::Migrations;
use super::quotas::Quotas;
use super::reply::Reply;
use crate::command::{ToCatalog, ToShard};
use crate::topology::Topology;

#[derive(Default)]
pub(super) struct Connections {
    pub quotas: Quotas,
    migrations: Migrations,
}

impl Connections {
    pub(super) fn in_cluster() -> Self {
        Self { quotas: Quotas::in_cluster(), ..Self::default() }
    }

    pub(super) fn set_limit(&mut self, limit: Option<u64>) {
        self.quotas.set_connection_limit(limit);
    }

    /// Handles the commands about quotas and migrations, and ignores the others.
    pub(super) fn track(&mut self, command: &ToCatalog, topology: &Topology) -> Option<Reply> {
        match *command {
            ToCatalog::ReserveQuota(connection, ref quota) => {
                let outcome = self.quotas.reserve(connection, quota, topology);
                return Some(Reply::to_shard_of(
                    connection,
                    ToShard::QuotaReserved(connection, outcome),
                ));
            }
            ToCatalog::ReportQuota(connection, ref quota) => self.quotas.record(connection, quota),
            ToCatalog::RequestMigration(connection, queue) => {
                let is_allowed = self.migrations.allow(connection, queue);
                let command = ToShard::MigrationAllowed(connection, is_allowed);
                return Some(Reply::to_shard_of(connection, command));
            }
            ToCatalog::Migrated { from, to } => {
                self.quotas.readdress(from, to);
                self.migrations.readdress(from, to);
            }
            ToCatalog::MigrationCancelled(connection) => self.migrations.forget(connection),
            ToCatalog::ConnectionClosed(connection) => {
                self.quotas.release(connection);
                self.migrations.forget(connection);
            }
            _ => {}
        }
        None
    }
}
