//! Users and their passwords.

use std::fmt;

use md5::Md5;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use crate::base::ids::Name;

const SALT_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HashAlgorithm {
    #[default]
    #[serde(rename = "rabbit_password_hashing_sha256", alias = "SHA256", alias = "sha256")]
    Sha256,
    #[serde(rename = "rabbit_password_hashing_sha512", alias = "SHA512", alias = "sha512")]
    Sha512,
    #[serde(rename = "rabbit_password_hashing_md5", alias = "MD5", alias = "md5")]
    Md5,
}

impl HashAlgorithm {
    fn salted(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        let input = [salt, password].concat();
        match self {
            Self::Sha256 => [salt, &Sha256::digest(input)].concat(),
            Self::Sha512 => [salt, &Sha512::digest(input)].concat(),
            Self::Md5 => [salt, &Md5::digest(input)].concat(),
        }
    }
}

/// The default is no password, which nothing matches.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Password {
    pub algorithm: HashAlgorithm,
    /// The salt, then the hash of the salt and the password, as RabbitMQ stores it.
    salted: Vec<u8>,
}

impl Password {
    pub fn new(algorithm: HashAlgorithm, password: &[u8], salt: [u8; SALT_BYTES]) -> Self {
        Self { algorithm, salted: algorithm.salted(&salt, password) }
    }

    /// `None` if the algorithm makes no hash of that length.
    pub fn hashed(algorithm: HashAlgorithm, salted: Vec<u8>) -> Option<Self> {
        let lengths = [0, algorithm.salted(&[0; SALT_BYTES], b"").len()];
        lengths.contains(&salted.len()).then_some(Self { algorithm, salted })
    }

    pub fn salted_hash(&self) -> &[u8] {
        &self.salted
    }

    /// A blank password never matches: RabbitMQ stores the hash of one for a user who is to log in
    /// only by certificate.
    pub fn matches(&self, password: &[u8]) -> bool {
        let salt = self.salted.get(..SALT_BYTES).unwrap_or_default();
        !password.is_empty() && self.algorithm.salted(salt, password).ct_eq(&self.salted).into()
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Password")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UserDef {
    pub name: Name,
    pub password: Password,
    pub tags: Vec<String>,
    /// The limit on the user's connections, to all vhosts together.
    pub max_connections: Option<u64>,
    /// The limit on the user's channels, on all connections together.
    pub max_channels: Option<u64>,
}

impl UserDef {
    /// Everybody knows this user's password, so it is let in from loopback only.
    pub const GUEST: &str = "guest";
    /// Whoever comes by the socket in the data folder, and has every right in every vhost. No user
    /// can have this name, as theirs are UTF-8.
    pub const OWNER: &[u8] = b"\xffowner";
    pub const ADMINISTRATOR: &str = "administrator";
    /// The tag of a user who may publish with another's `user_id`.
    pub const IMPERSONATOR: &str = "impersonator";

    pub fn owner() -> Self {
        Self { name: Self::OWNER.into(), tags: vec![Self::ADMINISTRATOR.into()], ..Self::default() }
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|it| it == tag)
    }
}
