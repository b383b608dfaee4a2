//! The memory that large requests and their responses may take in all.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::response::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::failure::Failure;
use crate::base::limits::KIB;

/// Each permit of the semaphore is a kibibyte.
pub(super) struct MemoryBudget {
    free: Arc<Semaphore>,
    kibibytes: u32,
}

pub(super) struct Reservation(OwnedSemaphorePermit);

/// A response's body, which keeps its part of the budget until it has been sent.
struct ReservedBody {
    bytes: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(KIB).try_into().unwrap_or(u32::MAX)
}

impl MemoryBudget {
    pub(super) fn new(bytes: usize) -> Self {
        let kibibytes = kibibytes(bytes);
        Self { free: Semaphore::new(kibibytes as usize).into(), kibibytes }
    }

    /// Waits until that much is free. A request for more than the whole budget gets all of it.
    pub(super) async fn reserve(&self, bytes: usize) -> Reservation {
        let permit = self.free.clone().acquire_many_owned(kibibytes(bytes).min(self.kibibytes));
        Reservation(permit.await.expect("it is never closed"))
    }
}

impl Reservation {
    /// Keeps as much as the response takes until that is sent, and releases the rest now.
    pub(super) async fn keep_for(mut self, response: Response) -> Result<Response, Failure> {
        let (head, body) = response.into_parts();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(Failure::unavailable)?;
        let _permit = self.0.split((bytes.len() / KIB).min(self.0.num_permits()));
        Ok(Response::from_parts(
            head,
            Body::from(Bytes::from_owner(ReservedBody { bytes, _permit })),
        ))
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;

    #[test]
    fn response_keeps_only_its_own_size_and_only_until_it_is_dropped() {
        let budget = MemoryBudget::new(10 * KIB);
        let reservation = block_on(budget.reserve(99 * KIB));
        assert_eq!(budget.free.available_permits(), 0);
        let response = block_on(reservation.keep_for(Response::new(vec![0; 3 * KIB].into())));
        assert_eq!(budget.free.available_permits(), 7);
        drop(response);
        assert_eq!(budget.free.available_permits(), 10);
    }
}
