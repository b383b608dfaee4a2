//! Users and their passwords.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::ids::Name;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserDef {
    pub name: Name,
    salt: [u8; 4],
    /// Of the salt and then the password, as RabbitMQ stores it.
    hash: Vec<u8>,
}

fn hash(salt: [u8; 4], password: &[u8]) -> Vec<u8> {
    Sha256::new().chain_update(salt).chain_update(password).finalize().to_vec()
}

impl UserDef {
    /// Everybody knows this user's password, so it is let in from loopback only.
    pub const GUEST: &str = "guest";

    pub fn new(name: Name, password: &[u8], salt: [u8; 4]) -> Self {
        Self { name, salt, hash: hash(salt, password) }
    }

    pub fn has_password(&self, password: &[u8]) -> bool {
        hash(self.salt, password).ct_eq(&self.hash).into()
    }
}
