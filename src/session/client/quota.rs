//! What the catalog counts of one connection.
//!
//! Limits on connections and channels span shards, so the catalog keeps the totals. Only a
//! connection that some limit covers tells it anything.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenRequest {
    Connection,
    /// With the protocol's number for it.
    Session(u16),
}

#[derive(Default)]
pub(super) struct QuotaUse {
    /// How many sessions the catalog counts, if it knows of the connection.
    counted: Option<usize>,
    /// What awaits the catalog's reply.
    request: Option<OpenRequest>,
}

impl QuotaUse {
    pub(super) fn is_counted(&self) -> bool {
        self.counted.is_some()
    }

    pub(super) fn is_requesting(&self) -> bool {
        self.request.is_some()
    }

    /// Whether the catalog counts another number of sessions than the connection has.
    #[inline]
    pub(super) fn is_outdated(&self, sessions: usize) -> bool {
        self.counted.is_some_and(|counted| counted != sessions) && self.request.is_none()
    }

    pub(super) fn note_reported(&mut self, sessions: usize) {
        self.counted = Some(sessions);
    }

    pub(super) fn begin_request(&mut self, request: OpenRequest, sessions: usize) {
        assert!(self.request.is_none(), "a connection's input waits for its open request");
        *self = Self { counted: Some(sessions), request: Some(request) };
    }

    pub(super) fn end_request(&mut self) -> Option<OpenRequest> {
        self.request.take()
    }
}
