//! The memory that large requests and their answers may take between them.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::response::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::failure::Failure;
use crate::base::limits::KIB;

/// A permit is a kibibyte.
pub(super) struct Room {
    free: Arc<Semaphore>,
    kibibytes: u32,
}

pub(super) struct Claim(OwnedSemaphorePermit);

/// An answer, which keeps its room until it has been sent.
struct Answer {
    bytes: Bytes,
    _room: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(KIB).try_into().unwrap_or(u32::MAX)
}

impl Room {
    pub(super) fn new(bytes: usize) -> Self {
        let kibibytes = kibibytes(bytes);
        Self { free: Semaphore::new(kibibytes as usize).into(), kibibytes }
    }

    /// Waits its turn. A request that needs more than there is gets all of it.
    pub(super) async fn claim(&self, bytes: usize) -> Claim {
        let permit = self.free.clone().acquire_many_owned(kibibytes(bytes).min(self.kibibytes));
        Claim(permit.await.expect("it is never closed"))
    }
}

impl Claim {
    /// Gives back all that the answer does not take.
    pub(super) async fn keep_for(mut self, response: Response) -> Result<Response, Failure> {
        let (head, body) = response.into_parts();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(Failure::unavailable)?;
        let _room = self.0.split((bytes.len() / KIB).min(self.0.num_permits()));
        Ok(Response::from_parts(head, Body::from(Bytes::from_owner(Answer { bytes, _room }))))
    }
}
