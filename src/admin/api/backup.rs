//! Streaming a backup, which a thread of its own reads from the disk.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use bytesize::ByteSize;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::cluster::at_standstill;
use crate::admin::failure::{Failure, Outcome};
use crate::base::limits::HTTP_HEAD_MAX_BYTES;
use crate::runtime::backup::{PIECE_BYTES, Snapshot};
use crate::topology::QueueDef;

/// Is held by the backup that is under way. A shard keeps one set of pins.
static UNDER_WAY: Mutex<()> = Mutex::const_new(());
/// A backup whose reader has just gone takes a moment to notice that.
const WAIT_FOR_LAST: Duration = Duration::from_secs(2);
/// With this many waiting, the disk reads on while the socket writes.
const PIECES_AHEAD: usize = 2;

/// Gathers bytes into pieces for the response's body, and blocks while that lags.
struct Pieces {
    filling: Vec<u8>,
    sender: mpsc::Sender<io::Result<Bytes>>,
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.filling.len() == PIECE_BYTES {
            self.flush()?;
        }
        let count = bytes.len().min(PIECE_BYTES - self.filling.len());
        self.filling.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        let piece = std::mem::replace(&mut self.filling, Vec::with_capacity(PIECE_BYTES));
        self.sender.blocking_send(Ok(piece.into())).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Pieces {
    /// Cuts the response off, so that any HTTP client sees a failure. hyper then drops what it has
    /// buffered, so zeros first push the archive's last words out of that buffer.
    fn abort(self, error: anyhow::Error) {
        _ = self.sender.blocking_send(Ok(vec![0; HTTP_HEAD_MAX_BYTES].into()));
        _ = self.sender.blocking_send(Err(io::Error::other(error)));
    }
}

/// A node's backup has the queues of which it has a copy, which must be all unless it is `partial`.
async fn check_copies(call: &Call) -> Result<(), Failure> {
    let view = call.broker.refresh_view().await?;
    let lacks = |def: &&Arc<QueueDef>| {
        def.is_stored() && !view.placement(def.shard).members.contains(&view.own())
    };
    let lacking = Vec::from_iter(call.db().topology.queues().filter(lacks).cloned());
    if let Some(first) = lacking.first().filter(|_| !call.flag("partial")) {
        return Err(Failure::bad(format_args!(
            "this node has no copy of some durable queues ({}), such as {}; back up a node that has all, or ask for a partial backup, in which they are empty",
            lacking.len(),
            first.resource()
        )));
    }
    Ok(())
}

/// It blocks, so it is for a thread of its own.
fn take_snapshot<'a>(broker: &'a Arc<Broker>, runtime: &Handle) -> Result<Snapshot<'a>, Failure> {
    let take = || {
        Snapshot::take(&broker.handle)
            .map_err(|error| Failure::unavailable(format_args!("cannot begin a backup: {error:#}")))
    };
    if broker.peers.is_some() { runtime.block_on(at_standstill(broker, take)) } else { take() }
}

pub(super) async fn get(call: Call) -> Outcome {
    let under_way = tokio::time::timeout(WAIT_FOR_LAST, UNDER_WAY.lock()).await;
    let under_way =
        under_way.map_err(|_| Failure::new(StatusCode::CONFLICT, "another backup is under way"))?;
    if call.broker.peers.is_some() {
        check_copies(&call).await?;
    }
    let Call { broker, user, .. } = call;
    let ((sender, mut pieces), (report_cut, cut)) =
        (mpsc::channel(PIECES_AHEAD), oneshot::channel());
    let runtime = Handle::current();
    let copy = move || {
        let snapshot = match take_snapshot(&broker, &runtime) {
            Ok(snapshot) => snapshot,
            Err(error) => return drop(report_cut.send(Err(error))),
        };
        _ = report_cut.send(Ok(()));
        tracing::info!("the user {:?} has begun a backup", user.name);
        let mut out = Pieces { filling: Vec::new(), sender };
        let outcome = snapshot.write(&mut out);
        drop(under_way);
        match outcome {
            Ok(summary) => {
                tracing::info!("the backup is complete, with {}", ByteSize(summary.bytes))
            }
            Err(error) => {
                tracing::warn!("the backup has failed: {error:#}");
                out.abort(error);
            }
        }
    };
    std::thread::Builder::new().name("backup".into()).spawn(copy).map_err(Failure::unavailable)?;
    cut.await.expect("a panic aborts")?;

    let body = futures_lite::stream::poll_fn(move |cx| pieces.poll_recv(cx));
    let headers = [
        (header::CONTENT_TYPE, "application/x-tar"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"leveret-backup.tar\""),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}
